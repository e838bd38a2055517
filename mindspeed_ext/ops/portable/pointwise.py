"""RMSNorm, SwiGLU and rotary embedding.

Each has its own backward pass, which keeps at most the input and writes the gradient in place,
where autograd would keep every intermediate and join slices by copying.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops.grouped import deliver
from mindspeed_ext.ops.portable.precision import wide_dtype


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, buffer: Tensor | None) -> Tensor:
        ctx.grad_buffer = buffer
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide_dtype(x))
        inverse_rms = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        unit = x * inverse_rms
        buffer = grad * unit
        rounded = buffer.reshape(-1, len(weight)).sum(0).to(weight.dtype)  # as without a buffer
        weight_grad = deliver(rounded, weight, ctx.grad_buffer)
        along_unit = buffer.mul_(weight).mean(-1, keepdim=True)
        x_grad = torch.mul(grad, weight.to(unit.dtype), out=buffer)
        x_grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms)
        return x_grad.to(x.dtype), weight_grad, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, grad_buffer: Tensor | None) -> Tensor:
    return _RMSNorm.apply(x, weight, eps, grad_buffer)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        result = x.new_empty(x.shape)
        (gate, up), (gate_grad, up_grad) = x.chunk(2, dim=-1), result.chunk(2, dim=-1)
        torch.mul(grad, up, out=gate_grad)
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
        return result


def swiglu(x: Tensor) -> Tensor:
    return _SwiGLU.apply(x)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    """Apply the rotation, or its transpose, to the leading channels and copy the others."""
    width = cos.shape[-1]
    if interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)
    else:
        first, second = slice(0, width // 2), slice(width // 2, width)
    out = x.new_empty(x.shape)
    torch.mul(x[..., :width], cos, out=out[..., :width])
    for target, source, sign in ((first, second, -1), (second, first, 1)):
        table = sin[..., source if transposed else target]
        out[..., target].addcmul_(x[..., source], table, value=-sign if transposed else sign)
    if width < x.shape[-1]:
        out[..., width:] = x[..., width:]
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.interleaved = interleaved
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, interleaved, transposed=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, ctx.interleaved, transposed=True), None, None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    return _Rope.apply(x, cos, sin, interleaved)
