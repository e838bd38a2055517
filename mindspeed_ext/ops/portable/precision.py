"""The precision in which the portable backends compute."""

import math
from functools import cache

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)


def wide_dtype(x: Tensor) -> torch.dtype:
    """fp32 for half-precision tensors, otherwise the tensor's own dtype."""
    return torch.promote_types(x.dtype, torch.float32)


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The fastest dtype for products of `x`: fp32 on a CPU without half-precision kernels."""
    emulated = x.is_cpu and x.element_size() == 2 and not _cpu_multiplies(x.dtype)
    return torch.float32 if emulated else x.dtype
