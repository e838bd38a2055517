"""The names that one tensor has in `torch_dist` checkpoints of different jobs."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from mindspeed_ext.checkpoints.index import Index

#: With expert parallelism there are two optimizers, and some formats say whose a tensor is.
_CHAIN = re.compile(r"^chained_\d+\.")
#: An MoE layer's second norm, on Transformer Engine's layers and on local ones.
_NORM = "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
#: Layers are stacked on a leading axis, or numbered in the key where they may differ, as they may
#: whenever `moe_layer_freq` is a list.
_LAYER = re.compile(r"(.*?\blayers\.)(?:(\d+)\.)?(.+)")


def is_optimizers(key: str) -> bool:
    return _CHAIN.sub("", key).startswith("optimizer.")


def _plain(key: str) -> str:
    return _CHAIN.sub("", key).replace(*_NORM)


def tensors(template: Any) -> Iterator[Any]:
    """Each ShardedTensor that loading `template` asks for."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    for value in nested_values(template):
        if isinstance(value, ShardedTensorFactory):
            yield from tensors(value.build())
        elif isinstance(value, ShardedTensor):
            yield value


def to_saved(template: dict[str, Any], contents: Index) -> dict[str, Any]:
    """`template`, asking for each tensor in the way that the checkpoint holds it."""
    from megatron.core.dist_checkpointing import mapping
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

    # Flat buffers are numbered within their optimizer, so there the prefix is part of the name.
    names = {_plain(key): key for key in contents.shapes if "optimizer.distributed." not in key}

    def translate(value: Any) -> Any:
        if isinstance(value, mapping.ShardedTensorFactory):
            return dataclasses.replace(
                value,
                build_fn=lambda *args: dict_list_map_outplace(translate, value.build_fn(*args)),
            )
        if isinstance(value, mapping.ShardedTensor) and value.key not in contents.shapes:
            return _translated(value, names, contents)
        if isinstance(value, mapping.ShardedObject) and value.key.endswith("_extra_state"):
            is_empty = value.data is None and value.unique_key not in contents.objects
            return mapping.LocalNonpersistentObject(None) if is_empty else value
        return value

    return dict(dict_list_map_outplace(translate, template))


def _translated(shard: Any, names: dict[str, str], contents: Index) -> Any:
    key = _plain(shard.key)
    if key in names:
        return dataclasses.replace(shard, key=names[key])
    if not (match := _LAYER.fullmatch(key)):
        return shard
    block, number, rest = match.groups()
    if number and (stacked := names.get(block + rest)):
        return _with_layer_axis(shard, stacked, int(number), contents.shapes[stacked][0])
    is_stacked = not number and shard.prepend_axis_num
    if is_stacked and (numbered := names.get(f"{block}{shard.global_offset[0]}.{rest}")):
        return _without_layer_axis(shard, numbered)
    return shard


def _with_layer_axis(shard: Any, key: str, layer: int, layers: int) -> Any:
    pieces = shard.axis_fragmentations
    return dataclasses.replace(
        shard,
        key=key,
        global_shape=(layers, *shard.global_shape),
        global_offset=(layer, *shard.global_offset),
        axis_fragmentations=pieces and (layers, *pieces),
        prepend_axis_num=shard.prepend_axis_num + 1,
    )


def _without_layer_axis(shard: Any, key: str) -> Any:
    pieces = shard.axis_fragmentations
    return dataclasses.replace(
        shard,
        key=key,
        global_shape=shard.global_shape[1:],
        global_offset=shard.global_offset[1:],
        axis_fragmentations=pieces and pieces[1:],
        prepend_axis_num=shard.prepend_axis_num - 1,
    )
