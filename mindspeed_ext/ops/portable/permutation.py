"""The order in which tokens reach their experts, and the way back."""

from typing import Any

import torch
from torch import Tensor


def expert_major_entries(routing_map: Tensor, count: int | None) -> Tensor:
    """`expert * t + token` for the entries set in `routing_map` [t, e], in rising order.

    As in Megatron, a `count` above the number that are set is made up with the others.
    """
    routed = routing_map.T.bool().reshape(-1)
    if count is None or routed.is_cpu:
        entries = routed.nonzero().squeeze(1)
        if count is None or count == len(entries):
            return entries
    # A sort has a known output size, so the host need not wait. An NPU's cores sort only floats.
    return routed.half().sort(descending=True, stable=True).indices[:count]


def permute(
    tokens: Tensor, routing_map: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    order = expert_major_entries(routing_map, num_out_tokens) % len(tokens)
    return tokens.index_select(0, order), order


def permute_top_k(
    tokens: Tensor, probs: Tensor, routing_map: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    entries = expert_major_entries(routing_map, len(tokens) * top_k)
    order = entries % len(tokens)
    return tokens.index_select(0, order), probs.T.reshape(-1).index_select(0, entries), order


class _Unpermute(torch.autograd.Function):
    """`index_add_` alone would keep all the rows for the backward pass."""

    @staticmethod
    def forward(ctx: Any, permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
        ctx.save_for_backward(order)
        return permuted.new_zeros(num_tokens, permuted.shape[1]).index_add_(0, order, permuted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def unpermute(permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
    return _Unpermute.apply(permuted, order, num_tokens)
