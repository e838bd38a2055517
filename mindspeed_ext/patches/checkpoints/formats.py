"""Check a checkpoint's files, and read its common state, in each of Megatron's formats."""

import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.checkpoints import damage, index, matching
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints.context import Load
from mindspeed_ext.utils.collectives import failing_together

SAME_LAYOUT = "The torch format loads only under the TP, PP and EP that saved it."


def require_whole(folder: Path) -> None:
    if fault := damage.find(folder):
        raise ConfigError(f"cannot load the checkpoint: {fault}")


def read_common_state(load: Load) -> None:
    """On every rank: check the checkpoint's files, and read how its job was set up."""
    folder = load.source.folder
    with failing_together():
        if not dist.is_initialized() or dist.get_rank() == 0 or not folder.is_dir():
            require_whole(folder)
        load.contents = index.read(folder)
        load.format = _format(load)
        try:
            _COMMON_READERS[load.format](load)
        except OSError as error:
            raise ConfigError(f"cannot load {folder}: {error}") from error


def _format(load: Load) -> str:
    folder, own = load.source.folder, load.option("ckpt_format")
    if (folder / damage.CONFIG).exists():
        found = "torch_dist"
    elif any(folder.glob("mp_rank_*")):
        found = "torch"
    elif own in ("fsdp_dtensor", "torch_dcp"):
        found = own
    else:
        raise ConfigError(
            f"cannot load the checkpoint: {folder / damage.CONFIG} is missing, or the format is "
            "not torch_dist. One that --zero-stage 2 saved loads only under that flag."
        )
    if own == "fsdp_dtensor" and found != own:
        raise ConfigError(
            f"--zero-stage 2 loads only the fsdp_dtensor format, and {folder} is in {found}. "
            "Go on from it with --zero-stage 1."
        )
    if found == "torch_dist" and own != found:
        raise ConfigError(f"{folder} is in the torch_dist format, and --ckpt-format is {own}")
    return str(found)


def _read_torch_dist(load: Load) -> None:
    from megatron.core import dist_checkpointing

    load.common = dist_checkpointing.load_common_state_dict(str(load.source.folder))


def _read_dcp(load: Load) -> None:
    """torch's own format keeps each value under a flat key."""
    import torch.distributed.checkpoint as dcp

    if load.contents is None:
        raise ConfigError(
            f"cannot load the checkpoint: {load.source.folder / index.NAME} is missing"
        )
    prefix = "opt_param_scheduler."
    flat = {key: None for key in load.contents.objects if key == "args" or key.startswith(prefix)}
    try:
        dcp.load(flat, checkpoint_id=load.source.folder, no_dist=True)
    except dcp.CheckpointException as error:
        ((failure, _),) = error.failures.values()
        raise ConfigError(f"cannot load {load.source.folder}: {failure}") from error
    load.common = {"args": flat.pop("args", None)}
    if flat:
        load.common["opt_param_scheduler"] = {k.removeprefix(prefix): v for k, v in flat.items()}
    if any(key.startswith("optimizer.") for key in load.contents.shapes):
        load.common["optimizer"] = {}


def own_file(folder: Path) -> Path:
    """In the `torch` format, each rank reads a file that is named after its place."""
    from megatron.training.checkpointing import get_checkpoint_name

    return folder.joinpath(*Path(get_checkpoint_name("", 0)).parts[1:])


def peek(path: Path, advice: str) -> Any:
    """The content of a file. Its tensors are mapped, and not read."""
    if not path.exists():
        raise ConfigError(f"cannot load the checkpoint: {path} is missing. {advice}")
    try:
        return torch.load(str(path), map_location="cpu", mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"cannot load {path}: {error}") from error


def _read_torch(load: Load) -> None:
    path = own_file(load.source.folder)
    saved = peek(path, SAME_LAYOUT)
    if not isinstance(saved, dict):
        raise ConfigError(f"cannot load {path}: Megatron did not save it")
    load.common = {key: saved[key] for key in ("args", "opt_param_scheduler") if key in saved}
    if "optimizer" in saved:
        load.common["optimizer"] = {}
    load.shapes = matching.shapes_by_name(saved)


_COMMON_READERS = {
    "torch_dist": _read_torch_dist,
    "torch": _read_torch,
    "fsdp_dtensor": _read_dcp,
    "torch_dcp": _read_dcp,
}
