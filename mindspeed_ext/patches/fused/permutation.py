"""Both token dispatchers' permutation through `ops.permute` and `ops.unpermute`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.ops.routing import expert_major_entries
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_UTILS = "megatron.core.transformer.moe.moe_utils"
_REASON = "Stock permutes tokens with general indexing, or with Transformer Engine."


def _is_special(given: dict[str, Any]) -> bool:
    flags = ("fused", "drop_and_pad", "return_batch_invariant_inverse_map")
    return any(map(given.get, flags)) or given.get("batch_invariant_inverse_map") is not None


@PATCHES.wrap(f"{_UTILS}.permute", reason=_REASON)
def permute(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    if _is_special(given):
        return original(*args, **kwargs)
    # The releases that take `tokens_per_expert` also return it, and trust `num_out_tokens`.
    recent = "tokens_per_expert" in given
    count = given["num_out_tokens"] if recent else None
    routing_map, probs = given["routing_map"], given["probs"]
    permuted, order = ops.permute(
        given["tokens"], routing_map, None if count is None else int(count)
    )
    if probs is not None:
        probs = probs.T.reshape(-1).index_select(0, expert_major_entries(routing_map, len(order)))
    return (permuted, probs, order, *((None, given["tokens_per_expert"]) if recent else ()))


@PATCHES.wrap(f"{_UTILS}.unpermute", reason=_REASON)
def unpermute(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    given = bind(original, args, kwargs).arguments
    if _is_special(given) or given["probs"] is not None:
        return original(*args, **kwargs)
    return ops.unpermute(
        given["permuted_tokens"], given["sorted_indices"], given["restore_shape"][0]
    )
