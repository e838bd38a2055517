"""The fused operators on an Ascend NPU, as calls to the operators that torch_npu registers.

An input outside an operator's documented limits goes to the portable backend, on the same device.
Nothing here waits for the device.
"""

# ruff: noqa: F401
from mindspeed_ext.ops.npu.flash import attention
from mindspeed_ext.ops.npu.flash_block import attention_block
from mindspeed_ext.ops.npu.loss import cross_entropy
from mindspeed_ext.ops.npu.permutation import permute_top_k, unpermute
from mindspeed_ext.ops.npu.pointwise import rms_norm, rope, swiglu
from mindspeed_ext.ops.npu.products import add_weight_gradient, grouped_linear
from mindspeed_ext.ops.portable import adamw, permute
