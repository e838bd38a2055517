"""The limits that torch_npu's fused operators have in common."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_DIMS = 8


def fusable(*tensors: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> bool:
    """Whether `tensors` share one of `dtypes`, and each has elements and 1 to 8 dimensions."""
    dtype = tensors[0].dtype
    return dtype in dtypes and all(
        t.dtype == dtype and t.numel() > 0 and 1 <= t.dim() <= MAX_DIMS for t in tensors
    )
