"""Token permutation, where every token has the same number of experts.

Each token gathers its rows and sums them in fp32. Atomic additions, which `index_add_` makes, would
round after every row, and in an order that changes from run to run.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.portable.permutation import expert_major_entries


def _sum_rows(rows: Tensor, order: Tensor) -> Tensor:
    return F.embedding_bag(order, rows.detach(), mode="sum")


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return tokens.index_select(0, sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None


def permute_top_k(
    tokens: Tensor, probs: Tensor, routing_map: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The order is [t, top_k]: the rows that hold each token."""
    if not tokens.numel():
        return portable.permute_top_k(tokens, probs, routing_map, top_k)
    entries = expert_major_entries(routing_map, len(tokens) * top_k)
    sources = (entries % len(tokens)).int()
    order = sources.argsort(stable=True).view(-1, top_k)
    permuted = _Permute.apply(tokens, sources, order)
    return permuted, probs.T.reshape(-1).index_select(0, entries), order


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, permuted: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return _sum_rows(permuted, order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (order,) = ctx.saved_tensors
        tokens = torch.arange(order.numel(), device=order.device) // order.shape[1]
        sources = torch.empty_like(tokens).scatter_(0, order.view(-1), tokens)
        return grad.index_select(0, sources), None


def unpermute(permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
    if order.dim() == 1:
        return portable.unpermute(permuted, order, num_tokens)
    return _Unpermute.apply(permuted, order)
