"""The names that one tensor has in `torch_dist` checkpoints of different jobs."""

import re
from collections.abc import Iterator
from typing import Any

from mindspeed_ext.checkpoints.index import Index

#: With expert parallelism there are two optimizers, and some formats say whose a tensor is.
_CHAIN = re.compile(r"^chained_\d+\.")
#: An MoE layer's second norm, on Transformer Engine's layers and on local ones.
_NORM = "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
_MOMENT = "optimizer.state.exp_avg."


def _plain(key: str) -> str:
    return _CHAIN.sub("", key).replace(*_NORM)


def _tensors(state: Any) -> Iterator[Any]:
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    kinds = ShardedTensor, ShardedTensorFactory
    return (value for value in nested_values(state) if isinstance(value, kinds))


def saved_names(contents: Index, template: dict[str, Any]) -> dict[str, str]:
    """For the keys of `template` that the checkpoint has under another name, that name."""
    # Flat buffers are numbered within their optimizer, so there the prefix is part of the name.
    saved = {_plain(key): key for key in contents.shapes if "optimizer.distributed." not in key}
    absent = {tensor.key for tensor in _tensors(template)} - contents.shapes.keys()
    return {key: saved[_plain(key)] for key in absent if _plain(key) in saved}


def trained_but_unasked(contents: Index, template: dict[str, Any]) -> set[str]:
    """The weights that have Adam moments in the checkpoint, and that this rank does not load."""
    asked = {_plain(tensor.key) for tensor in _tensors(template)}
    moments = (key for key in map(_plain, contents.shapes) if key.startswith(_MOMENT))
    trained = {key.removeprefix(_MOMENT) for key in moments}
    # A gated weight may be saved in two parts, KEY_w and KEY_v.
    return {key for key in trained - asked if re.sub("_[wv]$", "", key) not in asked}
