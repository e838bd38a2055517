"""RMSNorm through `ops.rms_norm`."""

from typing import Any

from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.patches.fused_ops import main_grads
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()


@PATCHES.wrap(
    "mindspeed_ext.patches.compatibility.norms.RMSNorm.forward",
    reason="Torch's RMSNorm is a chain of small kernels on most devices.",
)
def forward(original: Call, norm: Any, x: Tensor) -> Tensor:
    gain = norm.gain()
    buffers = main_grads.of([gain]) if norm.gradient_accumulation_fusion else None
    grad_buffer = buffers[0] if buffers else None
    out = ops.rms_norm(x.to(gain.dtype), gain, norm.eps, grad_buffer=grad_buffer)
    if buffers:
        main_grads.mark_when_filled([gain], out)
    return out
