"""`load_checkpoint`, step by step.

Each weight of the model is loaded, each weight of the checkpoint is used, and all ranks agree on
the iteration and the consumed samples; or the job stops. A new kind of source is one more `Kind`,
found in `sources.find` and read by an entry of `_READERS`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import matching, sources
from mindspeed_ext.checkpoints.sources import Kind
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.checkpoints import (
    formats,
    keys,
    locating,
    optimizer,
    progress,
    rng_state,
    unpickling,
    weights,
)
from mindspeed_ext.patches.checkpoints.context import MODULE, Load, policy
from mindspeed_ext.patches.checkpoints.resharding import SERIALIZATION, reading
from mindspeed_ext.patches.dist_train import training as dist_train
from mindspeed_ext.patches.high_availability import resume as rescue
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import holding, swapped
from mindspeed_ext.utils.log import say

PATCHES = PatchSet()
#: Set while Megatron's own function runs, for the steps that it calls back.
_inside: ContextVar[Load] = ContextVar("inside")


@PATCHES.wrap(
    f"{MODULE}.load_checkpoint",
    reason="Loading starts afresh, drops weights and ignores flags without a word, and knows "
    "nothing of sub-models or rescue checkpoints.",
)
def load_checkpoint(original: Call, *args: Any, **kwargs: Any) -> tuple[int, float]:
    from megatron.training import get_args

    if "model" in kwargs:  # as Megatron's upcycling calls it
        kwargs["ddp_model"] = kwargs.pop("model")
    load = Load(bind(original, args, kwargs), get_args())
    with unpickling.restricted():
        locating.find_source(load)
        rescue.prefer_if_newer(load)
        load.loads_optimizer = load.resumes and load.wants_optimizer
        with dist_train.loading_in_own_group(), optimizer.keeping_settings(load):
            _READERS[load.source.kind](load, original)
            progress.apply_override(load)
            rng_state.restore_or_reseed(load)
    progress.require_agreement(load)
    return load.iteration, load.flops


@PATCHES.wrap(
    "megatron.training.training.setup_model_and_optimizer",
    reason="With no folder, Megatron ignores `--finetune` and trains from random weights.",
    order=2,
)
def require_a_folder(original: Call, *args: Any, **kwargs: Any) -> Any:
    locating.require_a_folder()
    return original(*args, **kwargs)


def _start_afresh(load: Load, original: Call) -> None:
    say(f"{load.option('load_dir')} holds no checkpoint, so the weights are random.")


def _read_megatrons(load: Load, original: Call) -> None:
    formats.read_common_state(load)
    weights.check_meaning(load)
    optimizer.check(load)
    progress.check_sample_order(load)
    if load.format == "torch":
        weights.check_torch_format(load)  # the others have a template, and are checked below
    with _pointing_at_source(load):
        _call_megatron(load, original)
    optimizer.take_loaded_weights(load)


def _call_megatron(load: Load, original: Call) -> None:
    """It leaves out of its request whatever this job is told not to save."""
    parts = ("save_optim", "save_rng")
    asks_for_all = (
        dict.fromkeys(parts, True)
        if release.has(changes.RUN_CONFIG)
        else {f"no_{part}": False for part in parts}
    )
    load.call.arguments["strict"] = load.is_strict  # or the model would refuse what we allow
    explaining = _explaining_exit(load.option("load_dir"))
    with holding(_inside, load), swapped(policy(), **asks_for_all), explaining:
        load.iteration, load.flops = original(*load.call.args, **load.call.kwargs)


_READERS: dict[Kind, Callable[[Load, Call], None]] = {
    Kind.NOTHING: _start_afresh,
    Kind.MEGATRON: _read_megatrons,
    Kind.EXTERNAL: _call_megatron,
    Kind.RESCUE: lambda load, original: rescue.read(load),
}


@contextmanager
def _pointing_at_source(load: Load) -> Iterator[None]:
    """Leave Megatron no choice of its own."""
    source, given = load.source, load.call.arguments
    choice: dict[str, Any] = {
        "ckpt_step": source.iteration,
        "finetune": source.weights_only,
        "pretrained_checkpoint": None,
        "non_persistent_ckpt_type": None,
    }
    if release.has(changes.RUN_CONFIG):
        given.update(choice, load_dir=str(source.root), load_optim=load.loads_optimizer)
        if source.pretrained:  # which it treats specially in multimodal models
            given.update(load_dir=None, pretrained_checkpoint=str(source.root))
        yield
        return
    choice |= dict.fromkeys(("load", given["load_arg"]), str(source.root))
    load.flags.finetune |= source.pretrained  # as Megatron leaves it
    with swapped(load.flags, **choice, no_load_optim=not load.loads_optimizer):
        yield


@contextmanager
def _explaining_exit(folder: str) -> Iterator[None]:
    """Megatron gives up with status 0."""
    try:
        yield
    except SystemExit as stop:
        if stop.code:
            raise
        why = stop.__context__ or "Megatron's log says why"
        raise ConfigError(f"cannot load {folder}: {why}") from stop


# What Megatron calls back, in its order.


def _is_inside(*forms: str) -> Callable[[], bool]:
    def is_inside() -> bool:
        load = _inside.get(None)
        return load is not None and (not forms or load.format in forms)

    return is_inside


_KNOWN = "torch_dist", "torch", "fsdp_dtensor", "torch_dcp"


@PATCHES.wrap(
    f"{MODULE}.read_metadata",
    reason="Loading follows a tracker that `--ckpt-step` or the top tracker overrules.",
    until=changes.RUN_CONFIG,
    when=_is_inside(*_KNOWN),
)
def read_chosen_iteration(original: Call, *args: Any, **kwargs: Any) -> tuple[int, bool]:
    source = _inside.get().source
    return source.iteration, source.release


@PATCHES.wrap(
    f"{MODULE}._resolve_load_iteration",
    reason="Megatron prefers `latest_train_state.pt` to the tracker that users edit.",
    since=changes.RUN_CONFIG,
    when=_is_inside(*_KNOWN),
)
def resolve_chosen_iteration(original: Call, *args: Any, **kwargs: Any) -> tuple[int, bool, str]:
    source = _inside.get().source
    return source.iteration, source.release, ""


@PATCHES.wrap(
    f"{SERIALIZATION}.load",
    reason="Shows what the job asks of a `torch_dist` checkpoint, before any of it is read.",
    when=_is_inside("torch_dist"),
    order=1,
)
def check_torch_dist_request(original: Call, *args: Any, **kwargs: Any) -> Any:
    load, call = _inside.get(), bind(original, args, kwargs)
    if load.contents and matching.model_sections(call.arguments["sharded_state_dict"]):
        template = keys.to_saved(call.arguments["sharded_state_dict"], load.contents)
        weights.check_torch_dist(load, template, optimizer.is_tied_to_layout(load))
        optimizer.check_tensors(load, template)
        rng_state.trim_request(load, call.arguments["sharded_state_dict"])
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "torch.distributed.checkpoint.load_state_dict",
    reason="Shows what the job asks of an FSDP checkpoint, before any of it is read.",
    when=_is_inside("fsdp_dtensor", "torch_dcp"),
    aliases=False,
)
def check_dcp_request(original: Call, *args: Any, **kwargs: Any) -> None:
    load, template = _inside.get(), bind(original, args, kwargs).arguments["state_dict"]
    weights.check_dcp(load, template)
    with reading(load.source.folder):
        original(*args, **kwargs)


@PATCHES.wrap(
    f"{MODULE}._load_base_checkpoint",
    reason="Shows what was read, before Megatron hands it to the model and the optimizer.",
    when=_is_inside(),
)
def fit_saved_state(original: Call, *args: Any, **kwargs: Any) -> Any:
    load, is_preview = _inside.get(), bind(original, args, kwargs).arguments["rank0"]
    result = original(*args, **kwargs)
    saved = result[0]
    if saved is None and load.source.kind is Kind.MEGATRON:
        raise ConfigError(sources.lost_tracker(load.source.root, load.source.folder))
    if saved is not None and not is_preview:
        load.common.setdefault("args", saved.get("args"))
        if load.loads_optimizer:
            optimizer.fit_saved_state(load, saved.get("optimizer"))
        rng_state.fit_saved_state(load, saved)
    return result


@PATCHES.wrap(
    f"{MODULE}.load_args_from_checkpoint",
    reason="Loading runs code from the checkpoint, and may choose another iteration than the load.",
)
def load_args_from_checkpoint(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    flags, folder = given["args"], getattr(given["args"], given["load_arg"])
    step, spec, place = flags.ckpt_step, flags.spec, folder
    with unpickling.restricted(), _explaining_exit(folder):
        if folder and "://" not in folder:
            own = {"load_dir": folder, "pretrained_checkpoint": None}
            (source,) = locating.choose(flags, (vars(flags) | own).get).values()
            if not source:
                return flags
            formats.require_whole(place := source.folder)
            step = source.iteration if source.root == Path(folder) else step
        with swapped(flags, ckpt_step=step), reading(place):
            result = original(*args, **kwargs)
    if flags.spec != spec and not _is_known_spec(flags.spec):
        raise ConfigError(
            f"{folder} names --spec {flags.spec}, and loading runs no code that a checkpoint "
            "names. If you trust it, pass that --spec yourself."
        )
    return result


def _is_known_spec(spec: Any) -> bool:
    return bool(spec == ["local"] or str(spec[0]).startswith("megatron.core.models."))
