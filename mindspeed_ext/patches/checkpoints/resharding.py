"""`dist_checkpointing.load`, for checkpoints of any layout and of either kind of layers."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import damage, index
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints import keys, parameter_groups
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
LOADERS = tuple(
    f"megatron.core.dist_checkpointing.serialization.{name}"
    for name in ("load", "load_common_state_dict")
)
_SHARDS = "optimizer_shards"


@PATCHES.wrap(*LOADERS, reason="Its errors do not name the damaged file.", order=1)
def name_damage(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint import CheckpointException

    try:
        return original(*args, **kwargs)
    except (Exception, CheckpointException) as error:
        folder = str(bind(original, args, kwargs).arguments["checkpoint_dir"])
        if "://" not in folder and (fault := damage.find(Path(folder))):
            raise ConfigError(f"cannot load the checkpoint: {fault}") from error
        raise


@PATCHES.wrap(
    LOADERS[0],
    reason="Keys differ with expert parallelism, and for one norm of Transformer Engine's MoE.",
)
def under_saved_names(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

    call = bind(original, args, kwargs)
    template = call.arguments["sharded_state_dict"]
    contents = index.read(call.arguments["checkpoint_dir"])
    names = keys.saved_names(contents, template) if contents else {}

    def renamed(value: Any) -> Any:
        name = names.get(getattr(value, "key", ""))
        return dataclasses.replace(value, key=name) if name else value

    if names:
        call.arguments["sharded_state_dict"] = dict_list_map_outplace(renamed, template)
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    LOADERS[0],
    reason="It gives every rank the optimizers and parameter groups of rank 0, by position.",
)
def into_own_optimizers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

    call = bind(original, args, kwargs)
    template = dict(call.arguments["sharded_state_dict"])
    own = template.pop("optimizer", None)
    if not parameter_groups.parts(own):
        return original(*args, **kwargs)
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
