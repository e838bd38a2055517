"""RMSNorm, SwiGLU and rotary embedding, each one kernel forward and one or two backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.cuda import compiled
from mindspeed_ext.ops.grouped import deliver

_HAS_FUSED_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


def rms_norm(x: Tensor, weight: Tensor, eps: float, grad_buffer: Tensor | None) -> Tensor:
    if not (_HAS_FUSED_NORM and x.dtype == weight.dtype and x.numel()):
        return portable.rms_norm(x, weight, eps, grad_buffer)
    gain = weight.view_as(weight)
    if grad_buffer is not None and gain.requires_grad:
        gain.register_hook(lambda grad: deliver(grad, weight, grad_buffer))
    return F.rms_norm(x, weight.shape, gain, eps)


@compiled.kernel
def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=1)
    return (F.silu(gate) * up).to(x.dtype)


@compiled.kernel
def _swiglu_gradient(x: Tensor, grad: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=1)
    opening = gate.sigmoid()
    halves = up * opening * (1 + gate * (1 - opening)), gate * opening
    return torch.cat([(half * grad).to(x.dtype) for half in halves], dim=1)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _swiglu_gradient(*ctx.saved_tensors, grad.contiguous())


def swiglu(x: Tensor) -> Tensor:
    if not compiled.pays(x):
        return portable.swiglu(x)
    return _SwiGLU.apply(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def _turn(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair of channels (a, b) as (-b, a)."""
    axis = -1 if interleaved else -2
    pairs = x.unflatten(-1, (-1, 2) if interleaved else (2, -1))
    sign = torch.arange(-1, 2, 2, device=x.device)
    return (pairs.flip(axis) * (sign if interleaved else sign[:, None])).flatten(-2)


def _with_rest(rotated: Tensor, x: Tensor) -> Tensor:
    rotated, width = rotated.to(x.dtype), rotated.shape[3]
    return rotated if width == x.shape[3] else torch.cat([rotated, x[..., width:]], dim=3)


@compiled.kernel
def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    part = x[..., : cos.shape[3]].float()
    return _with_rest(part * cos + _turn(part, interleaved) * sin, x)


@compiled.kernel
def _rope_gradient(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    part = grad[..., : cos.shape[3]].float()
    return _with_rest(part * cos - _turn(part * sin, interleaved), grad)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.interleaved = interleaved
        ctx.save_for_backward(cos, sin)
        return _rope(x, cos, sin, interleaved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _rope_gradient(grad, *ctx.saved_tensors, ctx.interleaved), None, None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    if not compiled.pays(x):
        return portable.rope(x, cos, sin, interleaved=interleaved)
    return _Rope.apply(x, cos, sin, interleaved)
