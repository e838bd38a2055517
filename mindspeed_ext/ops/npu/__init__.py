"""The fused operators on an Ascend NPU, as calls to the operators that torch_npu registers.

An input outside an operator's documented limits goes to the portable body, on the same device.
"""

from mindspeed_ext.ops.npu.experts import grouped_linear, permute, unpermute
from mindspeed_ext.ops.npu.flash import attention
from mindspeed_ext.ops.npu.flash_block import attention_block
from mindspeed_ext.ops.npu.loss import cross_entropy
from mindspeed_ext.ops.npu.optimizer import adamw
from mindspeed_ext.ops.npu.pointwise import rms_norm, rope, swiglu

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
