"""The fused operators in plain PyTorch, for CPU and CUDA."""

from mindspeed_ext.ops.portable.experts import grouped_linear, permute, unpermute
from mindspeed_ext.ops.portable.flash import attention, attention_block
from mindspeed_ext.ops.portable.loss import cross_entropy
from mindspeed_ext.ops.portable.optimizer import adamw
from mindspeed_ext.ops.portable.pointwise import rms_norm, rope, swiglu

__all__ = [
    "adamw",
    "attention",
    "attention_block",
    "cross_entropy",
    "grouped_linear",
    "permute",
    "rms_norm",
    "rope",
    "swiglu",
    "unpermute",
]
