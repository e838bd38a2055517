"""Token permutation and the experts' matrix products."""

from collections.abc import Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from mindspeed_ext.ops.grouped import GroupedKernels, GroupedLinear
from mindspeed_ext.ops.portable.precision import matmul_dtype
from mindspeed_ext.ops.portable.products import add_product
from mindspeed_ext.ops.routing import expert_major_entries


def _products(
    x: Tensor, weights: Sequence[Tensor], counts: Sequence[int], transposed: bool
) -> Tensor:
    dtype, sizes = matmul_dtype(x), list(counts)
    out = x.new_empty(len(x), weights[0].shape[0 if transposed else 1], dtype=dtype)
    parts = zip(counts, x.to(dtype).split(sizes), weights, out.split(sizes), strict=True)
    for count, rows, weight, part in parts:
        if count:
            matrix = weight if dtype == x.dtype else weight.to(dtype)
            torch.mm(rows, matrix.t() if transposed else matrix, out=part)
    return out.to(x.dtype)


def _factors(grad: Tensor, x: Tensor, counts: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each expert, the two matrices whose product is its weight gradient."""
    dtype, sizes = matmul_dtype(x), list(counts)
    return zip(grad.to(dtype).t().split(sizes, dim=1), x.to(dtype).split(sizes), strict=True)


class _LoopKernels(GroupedKernels):
    """One product an expert, written straight into its place in the result."""

    def forward(self, x: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return _products(x, weights, counts, transposed=True)

    def input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return _products(grad, weights, counts, transposed=False)

    def weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        return [torch.mm(grads, rows).to(x.dtype) for grads, rows in _factors(grad, x, counts)]

    def add_weight_grads(
        self, buffers: Sequence[Tensor], grad: Tensor, x: Tensor, counts: Sequence[int]
    ) -> None:
        parts = zip(buffers, _factors(grad, x, counts), strict=True)
        for buffer, (grads, rows) in compress(parts, counts):
            add_product(buffer, grads, rows)


def grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Sequence[int],
    *,
    grad_buffers: Sequence[Tensor] | None = None,
) -> Tensor:
    return GroupedLinear.apply(_LoopKernels(), x, counts, grad_buffers, *weights)


def permute(
    tokens: Tensor, routing_map: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    order = expert_major_entries(routing_map, num_out_tokens) % len(tokens)
    return tokens.index_select(0, order), order


def unpermute(permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
    return permuted.new_zeros(num_tokens, permuted.shape[1]).index_add_(0, order, permuted)
