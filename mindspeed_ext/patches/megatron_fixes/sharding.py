"""Mark each parameter for the ranks that really share it, so that sums and norms are right."""

from typing import Any

from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_LAYERS = "megatron.core.tensor_parallel.layers"
_COLUMN, _ROW = (f"{_LAYERS}.{kind}ParallelLinear.__init__" for kind in ("Column", "Row"))


@PATCHES.wrap(
    _COLUMN,
    _ROW,
    reason="With expert TP unlike TP, experts communicate and sum gradients over dense groups.",
)
def use_expert_groups(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not self.is_expert:
        return
    self.explicit_expert_comm = True  # the token dispatcher gathers and reduces for it
    if self.config.expert_tensor_parallel_size == self.config.tensor_model_parallel_size:
        return
    for parameter in self.parameters():
        parameter.allreduce = False  # summed over expert data parallelism
        parameter.sequence_parallel = False  # and not again over TP, whose experts may differ
        if self.config.expert_tensor_parallel_size == 1:
            _count_in_norm(parameter)


@PATCHES.wrap(
    _COLUMN,
    _ROW,
    f"{_LAYERS}.VocabParallelEmbedding.__init__",
    reason="Under `--no-initialization`, the gradient norm takes weight shards for duplicates.",
    until="0.19",
)
def mark_shards(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.weight is not None:
        _count_in_norm(self.weight)


@PATCHES.wrap(
    "megatron.core.transformer.dot_product_attention.DotProductAttention.__init__",
    reason="The gradient norm takes each rank's learnable softmax offsets for duplicates.",
    since="0.16",
    until="0.21",
)
def mark_offsets(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

    original(self, *args, **kwargs)
    if self.config.softmax_type == "learnable":
        set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)


@PATCHES.wrap(
    "megatron.core.transformer.attention.SelfAttention.get_query_key_value_tensors",
    reason="With fewer query groups than TP ranks, the output gate keeps other ranks' heads.",
    since="0.16",
    until="0.19",
)
def own_gates(original: Call, attention: Any, *args: Any, **kwargs: Any) -> Any:
    results = original(attention, *args, **kwargs)
    if len(results) < 4:
        return results
    gates = results[3].split(results[0].shape[2], 2)
    return *results[:3], gates[attention.pg_collection.tp.rank() % len(gates)].contiguous()


def _count_in_norm(parameter: Any) -> None:
    """Without this mark, only the first tensor-parallel rank's gradient counts."""
    parameter.tensor_model_parallel = True
