"""RMSNorm, SwiGLU and rotary embedding."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.grouped import deliver
from mindspeed_ext.ops.npu.limits import fusable

_ROPE_CHANNELS = 896
_ROPE_ROWS = 1000


class _RMSNorm(torch.autograd.Function):
    """The operator gives the weight's gradient in fp32, which a buffer can take unrounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, buffer: Tensor | None) -> Tensor:
        out, inverse_rms = torch.ops.npu.npu_rms_norm(x, weight, eps)
        ctx.grad_buffer = buffer
        ctx.save_for_backward(x, weight, inverse_rms)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        x_grad, weight_grad = torch.ops.npu.npu_rms_norm_backward(grad, x, weight, inverse_rms)
        return x_grad, deliver(weight_grad, weight, ctx.grad_buffer), None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, grad_buffer: Tensor | None) -> Tensor:
    if not (fusable(x) and x.dim() > 1 and weight.dtype in (x.dtype, torch.float32)):
        return portable.rms_norm(x, weight, eps, grad_buffer)
    return _RMSNorm.apply(x, weight, eps, grad_buffer)


def swiglu(x: Tensor) -> Tensor:
    if not fusable(x):
        return portable.swiglu(x)
    return torch.ops.npu.npu_swiglu(x.contiguous(), -1)


class _Rope(torch.autograd.Function):
    """The operator's own formula keeps the input, for gradients of the tables."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
        ctx.mode = mode
        ctx.save_for_backward(cos, sin)
        return torch.ops.npu.npu_rotary_mul(x, cos, sin, mode)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grads = torch.ops.npu.npu_rotary_mul_backward(grad, grad, *ctx.saved_tensors, ctx.mode)
        return grads[0], None, None, None


def _rope_fits(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> bool:
    _, batch, heads, _ = x.shape
    if interleaved and (cos.shape[1] > 1 or batch * heads >= _ROPE_ROWS):
        return False
    return fusable(x, cos, sin) and cos.shape[3] < _ROPE_CHANNELS and max(batch, heads) < _ROPE_ROWS


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    if not _rope_fits(x, cos, sin, interleaved):
        return portable.rope(x, cos, sin, interleaved=interleaved)
    mode, width = "interleave" if interleaved else "half", cos.shape[3]
    if width == x.shape[3]:
        return _Rope.apply(x, cos, sin, mode)
    head, rest = x.split((width, x.shape[3] - width), dim=3)
    return torch.cat((_Rope.apply(head, cos, sin, mode), rest), dim=3)
