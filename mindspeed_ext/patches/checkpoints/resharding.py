"""`dist_checkpointing.load`, for checkpoints of any layout and of either kind of layers."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import damage, index
from mindspeed_ext.checkpoints.unpickling import UntrustedError
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints import keys, parameter_groups, unpickling
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.collectives import from_all_ranks

PATCHES = PatchSet()
SERIALIZATION = "megatron.core.dist_checkpointing.serialization"
_SHARDS = "optimizer_shards"


@PATCHES.wrap(
    f"{SERIALIZATION}.load",
    reason="Loading runs code from the checkpoint, misses tensors that are keyed otherwise, and "
    "gives every rank the optimizers and parameter groups of rank 0.",
)
def load_any_layout(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given = call.arguments
    with reading(given["checkpoint_dir"]):
        if contents := index.read(given["checkpoint_dir"]):
            given["sharded_state_dict"] = keys.to_saved(given["sharded_state_dict"], contents)
            _refuse_missing_tensors(given, contents)
        return _load_into_own_optimizers(original, call)


@PATCHES.wrap(
    *(
        f"{SERIALIZATION}.load_{part}"
        for part in ("common_state_dict", "tensors_metadata", "sharded_metadata")
    ),
    reason="Loading runs code from the checkpoint, and its errors do not name the damaged file.",
)
def load_part(original: Call, *args: Any, **kwargs: Any) -> Any:
    with reading(bind(original, args, kwargs).arguments["checkpoint_dir"]):
        return original(*args, **kwargs)


@contextmanager
def reading(folder: str | Path) -> Iterator[None]:
    """Run no code from `folder`, and name what in it is at fault."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with unpickling.restricted():
            yield
    except (Exception, CheckpointException) as error:
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
        for cause in (cause for cause in causes if isinstance(cause, UntrustedError)):
            raise ConfigError(f"cannot load {folder}: {cause}") from error
        if "://" not in str(folder) and (fault := damage.find(Path(folder))):
            raise ConfigError(f"cannot load the checkpoint: {fault}") from error
        raise


def _refuse_missing_tensors(given: dict[str, Any], contents: index.Index) -> None:
    """Megatron would fail only on the ranks that ask for one."""
    strict = getattr(given["strict"], "value", given["strict"])
    if strict != "assume_ok_unexpected" or not given["validate_access_integrity"]:
        return  # it makes its own comparison, or the ranks do not load together
    asked = {shard.key for shard in keys.tensors(given["sharded_state_dict"])}
    lacks = from_all_ranks(asked - contents.shapes.keys(), given.get("process_group"))
    if missing := set().union(*lacks):
        raise ConfigError(
            f"{given['checkpoint_dir']} lacks {len(missing)} of the job's tensors, "
            f"such as {min(missing)}"
        )


def _load_into_own_optimizers(original: Call, call: inspect.BoundArguments) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

    template = dict(call.arguments["sharded_state_dict"])
    own = template.pop("optimizer", None)
    if not parameter_groups.parts(own):
        return original(*call.args, **call.kwargs)
    shards = {str(id(v)): v for v in nested_values(own) if isinstance(v, ShardedBase)}
    call.arguments["sharded_state_dict"] = {**template, _SHARDS: shards}
    result = original(*call.args, **call.kwargs)
    state = result[0] if isinstance(result, tuple) else result
    loaded = state.pop(_SHARDS, {})

    def filled(value: Any) -> Any:
        if isinstance(value, ShardedBase):  # only a lenient `strict` leaves one unloaded
            return loaded.get(str(id(value)), value.data)
        return value.unwrap() if isinstance(value, LocalNonpersistentObject) else value

    saved, state["optimizer"] = state.get("optimizer"), dict_list_map_outplace(filled, own)
    parameter_groups.carry_over(saved, state["optimizer"])
    return result
