"""RMSNorm through `ops.rms_norm`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()


@PATCHES.wrap(
    "mindspeed_ext.patches.norms.RMSNorm.forward",
    reason="Torch's RMSNorm is a chain of small kernels on most devices.",
)
def forward(original: Callable[..., Tensor], norm: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x.to(norm.weight.dtype), norm.gain(), norm.eps)
