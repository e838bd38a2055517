"""Both token dispatchers' permutation through `ops.permute` and `ops.unpermute`."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.ops.portable.permutation import expert_major_entries
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_UTILS = "megatron.core.transformer.moe.moe_utils"
_REASON = "Stock permutes tokens with general indexing, or with Transformer Engine."


class _TopKCount(int):
    """The number of routed tokens, where each token is known to have the same number of experts."""


@PATCHES.wrap(
    "megatron.core.transformer.moe.token_dispatcher.MoEAlltoAllTokenDispatcher.preprocess",
    reason="Only the dispatcher knows, without asking the device, that no token is dropped.",
)
def mark_dropless(original: Call, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(dispatcher, *args, **kwargs)
    if isinstance(dispatcher.num_out_tokens, int) and not dispatcher.drop_and_pad:
        dispatcher.num_out_tokens = _TopKCount(dispatcher.num_out_tokens)
    return result


def _is_special(given: dict[str, Any]) -> bool:
    flags = ("fused", "drop_and_pad", "return_batch_invariant_inverse_map")
    return any(map(given.get, flags)) or given.get("batch_invariant_inverse_map") is not None


@PATCHES.wrap(f"{_UTILS}.permute", reason=_REASON)
def permute(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    if _is_special(given):
        return original(*args, **kwargs)
    # The releases that take `tokens_per_expert` also return it, and trust `num_out_tokens`.
    recent = "tokens_per_expert" in given
    tokens, routing_map, probs = given["tokens"], given["routing_map"], given["probs"]
    count = given["num_out_tokens"]
    if isinstance(count, _TopKCount) and count and probs is not None:
        permuted, probs, order = ops.permute_top_k(tokens, probs, routing_map, count // len(tokens))
    else:
        known = count is not None and (recent or not tokens.is_cpu)
        permuted, order = ops.permute(tokens, routing_map, int(count) if known else None)
        if probs is not None:
            entries = expert_major_entries(routing_map, len(order))
            probs = probs.T.reshape(-1).index_select(0, entries)
    return (permuted, probs, order, *((None, given["tokens_per_expert"]) if recent else ()))


@PATCHES.wrap(f"{_UTILS}.unpermute", reason=_REASON)
def unpermute(original: Call, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(original, args, kwargs).arguments
    if _is_special(given) or given["probs"] is not None:
        return original(*args, **kwargs)
    return ops.unpermute(
        given["permuted_tokens"], given["sorted_indices"], given["restore_shape"][0]
    )


class _ReorderChunks(torch.autograd.Function):
    """One copy each way. Autograd would also fill a gradient for every empty chunk."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int], order: list[int]) -> Tensor:
        ctx.inverse = [sizes[n] for n in order], sorted(range(len(order)), key=order.__getitem__)
        chunks = x.split(sizes)
        return torch.cat([chunks[n] for n in order if sizes[n]])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _ReorderChunks.apply(grad, *ctx.inverse), None, None


@PATCHES.wrap(f"{_UTILS}.sort_chunks_by_idxs", reason="Stock's launches grow with the experts.")
def sort_chunks(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    if given["fused"]:
        return original(*args, **kwargs)
    sizes, order = given["split_sizes"].tolist(), given["sorted_idxs"].tolist()
    if order == sorted(order) or not any(sizes):  # Otherwise a schedule may free the input.
        return given["input"], given["probs"]
    tensors = given["input"], given["probs"]
    return tuple(None if x is None else _ReorderChunks.apply(x, sizes, order) for x in tensors)
