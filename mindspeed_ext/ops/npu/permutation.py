"""Token permutation, where every token has the same number of experts."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.npu.limits import fusable

_TOP_K_LIMIT = 512
_INDEX_LIMIT = 2**24 - 1


def permute_top_k(
    tokens: Tensor, probs: Tensor, routing_map: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The order is the operator's own: int32 [t, top_k], the rows that hold each token."""
    count = len(tokens) * top_k
    if not (fusable(tokens) and fusable(probs) and top_k < _TOP_K_LIMIT and count < _INDEX_LIMIT):
        return portable.permute_top_k(tokens, probs, routing_map, top_k)

    def permute(rows: Tensor, weights: Tensor | None) -> Any:
        return torch.ops.npu.npu_moe_token_permute_with_routing_map(
            rows, routing_map, probs=weights, num_out_tokens=count
        )

    if probs.dtype == tokens.dtype:
        permuted, permuted_probs, order = permute(tokens, probs)
    else:  # The operator takes one dtype, and a router may be wider than the model.
        permuted, _, order = permute(tokens, None)
        zeros, permuted_probs, _ = permute(probs.new_zeros(len(probs), 1), probs)
        permuted_probs = permuted_probs + zeros[:, 0]  # Its backward needs the rows' gradient.
    return permuted, permuted_probs, order.view(-1, top_k)


class _Unpermute(torch.autograd.Function):
    """The transpose of a permutation. `npu_moe_token_unpermute` would keep all the rows."""

    @staticmethod
    def forward(ctx: Any, permuted: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        like_tokens = permuted[: len(order)]  # Only its shape and dtype are read.
        return torch.ops.npu.npu_moe_token_permute_grad(
            like_tokens, permuted, order, order.view(-1)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Sorting the copies of the tokens by their rows puts each in its row.
        return torch.ops.npu.npu_moe_token_permute(grad, *ctx.saved_tensors)[0], None


def unpermute(permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
    if order.dim() == 1:
        return portable.unpermute(permuted, order, num_tokens)
    return _Unpermute.apply(permuted, order)
