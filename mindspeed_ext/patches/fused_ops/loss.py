"""The vocabulary-parallel loss through `ops.cross_entropy`."""

from typing import Any

from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_REASON = "Stock keeps an fp32 copy of the logits and makes three collective calls."


@PATCHES.wrap(
    "megatron.core.tensor_parallel.cross_entropy.vocab_parallel_cross_entropy",
    "megatron.core.fusions.fused_cross_entropy.fused_vocab_parallel_cross_entropy",
    reason=_REASON,
    until=changes.CORE_OPS,
)
@PATCHES.wrap(
    "megatron.core.ops.loss.cross_entropy.vocab_parallel_cross_entropy",
    "megatron.core.ops.loss.fused_cross_entropy.fused_vocab_parallel_cross_entropy",
    reason=_REASON,
    since=changes.CORE_OPS,
)
def cross_entropy(original: Call, *args: Any, **kwargs: Any) -> Tensor:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    given = bind(original, args, kwargs).arguments
    if given.get("batch_invariant_tp_shards") is not None:
        return original(*args, **kwargs)
    return ops.cross_entropy(
        given["vocab_parallel_logits"],
        given["target"],
        group=given.get("tp_group") or get_tensor_model_parallel_group(),
        label_smoothing=given.get("label_smoothing", 0.0),
    )
