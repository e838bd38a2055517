"""The fused operators in plain PyTorch, for the CPU and for what a device's kernels do not take."""

# ruff: noqa: F401
from mindspeed_ext.ops.portable.flash import attention, attention_block
from mindspeed_ext.ops.portable.loss import cross_entropy
from mindspeed_ext.ops.portable.optimizer import adamw
from mindspeed_ext.ops.portable.permutation import permute, permute_top_k, unpermute
from mindspeed_ext.ops.portable.pointwise import rms_norm, rope, swiglu
from mindspeed_ext.ops.portable.products import add_weight_gradient, grouped_linear
