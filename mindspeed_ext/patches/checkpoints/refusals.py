"""Where Megatron's loading would exit with status 0, or start afresh, stop and say why."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import damage, index, replacing, tracker
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints.saving import MODULE
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()


def from_all_ranks(value: Any) -> list[Any]:
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def refuse_any(fault: str | None) -> None:
    """On every rank: raise the first rank's fault, if any has one."""
    if fault := next(filter(None, from_all_ranks(fault)), None):
        raise ConfigError(f"cannot load the checkpoint: {fault}")


@PATCHES.wrap(
    f"{MODULE}._get_checkpoint_format",
    reason="A damaged file ends some ranks with status 0, or with an error that names no file.",
)
def refuse_damage(original: Callable[..., str], name: str, *args: Any, **kwargs: Any) -> str:
    import torch.distributed as dist

    if "://" not in str(name):
        folder = Path(name)
        replacing.recover([folder.parent])
        fault = None if dist.is_initialized() and dist.get_rank() else _folder_fault(folder)
        refuse_any(fault or _own_fault(folder))
    return original(name, *args, **kwargs)


def _folder_fault(folder: Path) -> str | None:
    flag = vars(settings.get()).get
    expects_config = flag("ckpt_format") == "torch_dist" and not flag("auto_detect_ckpt_format")
    if fault := damage.find(folder):
        return fault
    if expects_config and index.read(folder) and not (folder / damage.CONFIG).exists():
        return f"{folder / damage.CONFIG} is missing, or the format is not torch_dist"
    return None


def _own_fault(folder: Path) -> str | None:
    """In the `torch` format, each rank reads a file that is named after its place."""
    from megatron.core import parallel_state
    from megatron.training.checkpointing import get_checkpoint_name

    if not (any(folder.glob("mp_rank_*")) and parallel_state.model_parallel_is_initialized()):
        return None
    path = folder.joinpath(*Path(get_checkpoint_name("", 0)).parts[1:])
    advice = "The torch format loads only under the TP, PP and EP that saved it."
    return None if path.exists() else f"{path} is missing. {advice}"


@PATCHES.wrap(
    f"{MODULE}.read_metadata",
    reason="It exits with status 0 on a damaged tracker. Despite `--ckpt-step`, the `torch` "
    "format takes the distributed optimizer from the tracker's iteration.",
)
def read_tracker(original: Callable[..., Any], name: str) -> Any:
    flags, root = settings.get(), Path(name).parent
    if getattr(flags, "ckpt_step", None) and flags.load and Path(flags.load) == root:
        return flags.ckpt_step, False
    tracker.read(root)
    return original(name)


def _refuse_misplaced(root: Path) -> None:
    if (root / index.NAME).exists() or any(root.glob("mp_rank_*")):
        raise ConfigError(
            f"--load {root} is one iteration's folder. Name the folder above it, "
            "and choose the iteration with --ckpt-step."
        )
    tracker.refuse_lost(root, [path for path in root.glob("iter_*") if not damage.find(path)])


@PATCHES.wrap(
    f"{MODULE}.load_checkpoint",
    reason="It trains from random weights when it finds no tracker, and gives up with status 0.",
    order=-1,
)
def refuse_fresh_start(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.training.checkpointing import checkpoint_exists

    flags = settings.get()
    load = getattr(flags, "load", None)
    if load and not (flags.ckpt_step or checkpoint_exists(load)):
        _refuse_misplaced(Path(load))
        looks_elsewhere = flags.pretrained_checkpoint or flags.non_persistent_ckpt_type
        if flags.finetune and not (looks_elsewhere or state.is_on()):
            raise ConfigError(f"--finetune needs a checkpoint, and {load} has no {tracker.NAME}")
    try:
        return original(*args, **kwargs)
    except SystemExit as stop:
        if stop.code:
            raise
        raise ConfigError(f"cannot load {load}; Megatron's log says why") from stop


def is_strict() -> bool:
    """Whether `--dist-ckpt-strictness` leaves a difference in weights an error."""
    return bool(settings.get().dist_ckpt_strictness.startswith(("assume_ok", "raise")))
