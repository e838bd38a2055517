"""Compare a job with the one that saved its checkpoint; refuse or reseed what cannot carry over."""

import zlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import index
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parallel import schemes
from mindspeed_ext.patches.checkpoints import keys, streams
from mindspeed_ext.patches.checkpoints.refusals import from_all_ranks, is_strict
from mindspeed_ext.patches.checkpoints.saving import MODULE
from mindspeed_ext.patches.groups.state import say
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_SPLITS = {
    "TP": "tensor_model_parallel_size",
    "PP": "pipeline_model_parallel_size",
    "EP": "expert_model_parallel_size",
    "expert TP": "expert_tensor_parallel_size",
}
_LAYOUT = {**_SPLITS, "CP": "context_parallel_size", "world size": "world_size"}
_TIED_TO_LAYOUT = ("dp_reshardable", "dp_zero_gather_scatter")


@dataclass
class _Load:
    """What one `load_checkpoint` call has learned so far."""

    wants_rng: bool
    wants_optimizer: bool
    trains: bool
    #: The checkpoint's arguments and other unsharded values, which Megatron reads first.
    common: dict[str, Any] | None = None
    folder: Path | None = None
    #: Why the random streams cannot be restored.
    reseed_because: str | None = None
    restores_rng: bool = False


_load: ContextVar[_Load | None] = ContextVar("load", default=None)


@PATCHES.wrap(
    f"{MODULE}.load_checkpoint",
    reason="Random streams that it cannot restore stop the job, or replay its first iterations.",
    order=-1,
)
def restore_or_reseed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    has_optimizer = given["optimizer"] is not None
    trains = has_optimizer and not settings.get().skip_train
    load = _Load(_wants(given, "rng"), _wants(given, "optim") and has_optimizer, trains)
    token = _load.set(load)
    try:
        result = original(*args, **kwargs)
    finally:
        _load.reset(token)
    if load.reseed_because:
        reseed(result[0])
        say([f"Random streams are reseeded, so dropout will differ: {load.reseed_because}."])
    elif load.restores_rng and load.folder:
        streams.restore_own(load.folder)
    return result


def _wants(given: dict[str, Any], part: str) -> bool:
    """From 0.21, the caller may overrule the flag."""
    asked = given.get(f"load_{part}")
    return not getattr(settings.get(), f"no_load_{part}") if asked is None else bool(asked)


def reseed(iteration: int) -> None:
    """Start streams that depend on `--seed` and `iteration`."""
    from megatron.training.initialize import _set_random_seed

    flags = settings.get()
    seed = 1 + zlib.crc32(f"{flags.seed} {iteration}".encode()) // 2
    _set_random_seed(seed, flags.data_parallel_random_init)


@PATCHES.wrap(
    f"{MODULE}._load_base_checkpoint",
    reason="Shows what was saved, before and after Megatron asks for this layout's part of it.",
    when=lambda: _load.get() is not None,
)
def compare_jobs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    load, given = _load.get(), bind(original, args, kwargs).arguments
    assert load is not None
    finetune = given.get("finetune") or settings.get().finetune
    if given["rank0"]:
        result = original(*args, **kwargs)
        load.common, load.folder = result[0], Path(str(result[1]))
        load.wants_optimizer &= not (finetune or result[2])
        if load.common and load.wants_optimizer:
            _check_optimizer(load.common)
        return result
    if load.common and (template := given["sharded_state_dict"]):
        _trim_request(load, template)
    result = saved, name, release, _ = original(*args, **kwargs)
    if saved and not (finetune or release):
        load.folder = Path(name).parents[1] if str(name).endswith(".pt") else Path(str(name))
        if load.trains:
            _check_sample_order(saved.get("args"))
        _settle_streams(load, saved)
    return result


def _changes(saved_args: Any, degrees: dict[str, str]) -> str:
    now = vars(settings.get())
    was = {name: getattr(saved_args, name, None) or now[name] for name in degrees.values()}
    return ", ".join(
        f"{label} was {was[name]} and is {now[name]}"
        for label, name in degrees.items()
        if was[name] != now[name]
    )


def _recut(saved_args: Any) -> str:
    """Every grid of one TP size gives a rank as many values, so Megatron notices nothing."""
    was, now = (
        schemes.grid_name(vars(args)) for args in (saved_args or settings.get(), settings.get())
    )
    return f"the layers had {was} and have {now}" if was != now else ""


def _optimizer_format(common: dict[str, Any]) -> str | None:
    """megatron-core 0.12 names it only within the optimizer's state."""
    own = common.get("optimizer")
    inside = own.get("param_state_sharding_type") if isinstance(own, dict) else None
    return (common.get("content_metadata") or {}).get("distrib_optim_sharding_type", inside)


def _check_optimizer(common: dict[str, Any]) -> None:
    saved_args, flags = common.get("args"), settings.get()
    if getattr(saved_args, "no_save_optim", False):
        return
    was_sharded = getattr(saved_args, "use_distributed_optimizer", None)
    if flags.use_distributed_optimizer and was_sharded is False and "optimizer" in common:
        raise ConfigError(
            "the checkpoint was saved without --use-distributed-optimizer. Resume without it, "
            "or give up the optimizer's state with --no-load-optim."
        )
    form = _optimizer_format(common)
    if form in _TIED_TO_LAYOUT and (changes := _changes(saved_args, _SPLITS) or _recut(saved_args)):
        raise ConfigError(
            f"{changes}, but the checkpoint's optimizer is in the {form} format. Resume under "
            "the old layout and save once, or give up the optimizer's state with --no-load-optim."
        )


def _trim_request(load: _Load, template: dict[str, Any]) -> None:
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    assert load.common is not None and load.folder is not None
    if not isinstance(template.get("rng_state"), (ShardedObject, type(None))):
        return  # not the torch_dist format
    if _changes(load.common.get("args"), _LAYOUT):
        template.pop("rng_state", None)
    contents = index.read(load.folder)
    if contents and is_strict() and load.wants_optimizer:
        unused = set.intersection(*from_all_ranks(keys.trained_but_unasked(contents, template)))
        if unused:
            raise ConfigError(
                f"the model lacks {len(unused)} of the weights that {load.folder} trained, such "
                f"as {min(unused)}. To drop them, pass --dist-ckpt-strictness log_all."
            )


def _check_sample_order(saved_args: Any) -> None:
    flags = settings.get()
    by_replica = flags.dataloader_type == "cyclic" and flags.data_sharding and not state.is_on()
    if by_replica and (changes := _changes(saved_args, {"DP": "data_parallel_size"})):
        raise ConfigError(
            f"{changes}, and the order of --dataloader-type cyclic depends on it. To go on in a "
            "new order, which may repeat samples of this epoch, pass --no-data-sharding."
        )


def _settle_streams(load: _Load, saved: dict[str, Any]) -> None:
    """If the streams cannot be restored, hand Megatron the present ones to restore."""
    import torch

    states = saved.get("rng_state")
    by_place = states if isinstance(states, dict) else {}  # as FSDP's format keeps them
    states = next(iter(by_place.values()), states)
    if changes := _changes(saved.get("args"), _LAYOUT):
        saved.pop("rerun_state_machine", None)
    if not load.wants_rng:
        return
    if changes:
        load.reseed_because = changes
    elif not states:
        load.reseed_because = "the checkpoint has none"
    elif states[0]["cuda_rng_state"].shape != torch.cuda.get_rng_state().shape:
        load.reseed_because = "the checkpoint is from another kind of device"
    else:
        load.restores_rng = True
        return
    present = [streams.current()] * settings.get().data_parallel_size
    saved["rng_state"] = dict.fromkeys(by_place, present) or present
