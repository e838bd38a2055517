"""The fused operators on an NVIDIA GPU, as calls to torch's own kernels and to `torch.compile`.

An input that a kernel does not take, on this GPU and this torch, goes to the portable backend.
"""

# ruff: noqa: F401
from mindspeed_ext.ops.cuda.flash import attention
from mindspeed_ext.ops.cuda.flash_block import attention_block
from mindspeed_ext.ops.cuda.loss import cross_entropy
from mindspeed_ext.ops.cuda.permutation import permute_top_k, unpermute
from mindspeed_ext.ops.cuda.pointwise import rms_norm, rope, swiglu
from mindspeed_ext.ops.cuda.products import add_weight_gradient, grouped_linear
from mindspeed_ext.ops.portable import adamw, permute
