"""Weight gradients that go into a buffer, and the autograd shell of `grouped_linear`."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def deliver(weight_grad: Tensor, weight: Tensor, grad_buffer: Tensor | None) -> Tensor:
    """What autograd gets for `weight`: its gradient, or a placeholder once the buffer has it."""
    if grad_buffer is None:
        return weight_grad.to(weight.dtype)
    grad_buffer.add_(weight_grad)
    return torch.empty_like(weight)


class GroupedKernels(Protocol):
    """Products over rows that are sorted by expert. They run without autograd."""

    def forward(self, x: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        """`x_e @ weights[e].T` for every expert: [m, n]."""

    def input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        """`grad_e @ weights[e]` for every expert: [m, k]."""

    def weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        """`grad_e.T @ x_e` for every expert: [n, k] each, zeros for an expert without rows."""

    def add_weight_grads(
        self, buffers: Sequence[Tensor], grad: Tensor, x: Tensor, counts: Sequence[int]
    ) -> None:
        """Add the weight gradients into `buffers`."""


class GroupedLinear(torch.autograd.Function):
    """`GroupedLinear.apply(kernels, x, counts, grad_buffers, *weights)`."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: GroupedKernels,
        x: Tensor,
        counts: Sequence[int],
        grad_buffers: Sequence[Tensor] | None,
        *weights: Tensor,
    ) -> Tensor:
        ctx.kernels, ctx.counts, ctx.grad_buffers = kernels, counts, grad_buffers
        ctx.save_for_backward(x, *weights)
        return kernels.forward(x, weights, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        kernels, counts, grad = ctx.kernels, ctx.counts, grad.contiguous()
        x_grad = kernels.input_grad(grad, weights, counts) if ctx.needs_input_grad[1] else None
        weight_grads: Sequence[Tensor | None]
        if not any(ctx.needs_input_grad[4:]):
            weight_grads = [None] * len(weights)
        elif ctx.grad_buffers is None:
            weight_grads = kernels.weight_grads(grad, x, counts)
        else:
            kernels.add_weight_grads(ctx.grad_buffers, grad, x, counts)
            weight_grads = torch.empty_like(weights[0]).expand(len(weights), -1, -1).unbind()
        return None, x_grad, None, None, *weight_grads
