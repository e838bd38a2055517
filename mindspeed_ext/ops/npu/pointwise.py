"""RMSNorm, SwiGLU and rotary embedding."""

import torch
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.npu.limits import fusable

_ROPE_CHANNELS = 896
_ROPE_ROWS = 1000


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not (fusable(x) and x.dim() > 1 and weight.dtype in (x.dtype, torch.float32)):
        return portable.rms_norm(x, weight, eps)
    return torch.ops.npu.npu_rms_norm(x, weight, eps)[0]


def swiglu(x: Tensor) -> Tensor:
    if not fusable(x):
        return portable.swiglu(x)
    return torch.ops.npu.npu_swiglu(x.contiguous(), -1)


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
        return torch.ops.npu.npu_rotary_mul(x, cos, sin, mode)
    head, rest = x.split((width, x.shape[3] - width), dim=3)
    return torch.cat((torch.ops.npu.npu_rotary_mul(head, cos, sin, mode), rest), dim=3)
