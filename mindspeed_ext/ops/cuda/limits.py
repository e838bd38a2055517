"""What this GPU can run."""

from functools import cache

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
#: Kernels load 16 bytes at a time, which is this many elements in half precision.
ALIGNMENT = 8


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability; zeros for any other device, AMD's GPUs among them."""
    nvidia = device.type == "cuda" and torch.version.cuda
    return torch.cuda.get_device_capability(device) if nvidia else (0, 0)


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if its rows do not each start at a multiple of 16 bytes."""
    *outer, inner = x.stride()
    if inner == 1 and not any(n % ALIGNMENT for n in (*outer, x.storage_offset())):
        return x
    return x.clone(memory_format=torch.contiguous_format)
