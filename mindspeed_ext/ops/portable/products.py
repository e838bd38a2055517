"""Matrix products by group, and products that accumulate."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from mindspeed_ext.ops.grouped import GroupedKernels, GroupedLinear
from mindspeed_ext.ops.portable.precision import matmul_dtype


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    if total.dtype == grad.dtype == x.dtype:
        total.addmm_(grad.t(), x)
    else:
        total.add_(grad.t() @ x)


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


def _by_expert(grad: Tensor, x: Tensor, counts: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    dtype, sizes = matmul_dtype(x), list(counts)
    return zip(grad.to(dtype).split(sizes), x.to(dtype).split(sizes), strict=True)


class LoopKernels(GroupedKernels):
    """One product an expert, written straight into its place in the result."""

    def __init__(self, add: Callable[[Tensor, Tensor, Tensor], None] = add_weight_gradient) -> None:
        self._add = add

    def forward(self, x: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return _products(x, weights, counts, transposed=True)

    def input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return _products(grad, weights, counts, transposed=False)

    def weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        return [(grads.t() @ rows).to(x.dtype) for grads, rows in _by_expert(grad, x, counts)]

    def add_weight_grads(
        self, buffers: Sequence[Tensor], grad: Tensor, x: Tensor, counts: Sequence[int]
    ) -> None:
        parts = zip(buffers, _by_expert(grad, x, counts), strict=True)
        for buffer, (grads, rows) in compress(parts, counts):
            self._add(buffer, grads, rows)


def grouped_linear(
    x: Tensor, weights: Sequence[Tensor], counts: Sequence[int], buffers: Sequence[Tensor] | None
) -> Tensor:
    return GroupedLinear.apply(LoopKernels(), x, counts, buffers, *weights)
