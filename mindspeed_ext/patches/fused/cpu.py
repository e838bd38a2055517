"""Two costs that only a CPU pays: page faults, and emulated half-precision products."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindspeed_ext.ops.portable.precision import matmul_dtype
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@PATCHES.wrap(
    "megatron.core.transformer.transformer_block.TransformerBlock.__init__",
    reason="glibc returns large tensors to the system, so every step faults their pages in again.",
)
def keep_freed_memory(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.core.tensor_parallel.layers.linear_with_grad_accumulation_and_async_allreduce",
    reason="Without half-precision instructions, an fp32 product is many times faster.",
)
def widen_linear(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    x = args[0] if args else kwargs["input"]
    dtype = matmul_dtype(x)
    if dtype == x.dtype:
        return original(*args, **kwargs)
    call = bind(original, args, kwargs)
    given = call.arguments
    if given["grad_output_buffer"] is not None or given.get("gtp_remat_size", 1) > 1:
        return original(*args, **kwargs)
    for name in ("input", "weight", "bias"):
        given[name] = None if given[name] is None else given[name].to(dtype)
    given["gradient_accumulation_fusion"] = False  # The widened weight has no `main_grad`.
    return original(*call.args, **call.kwargs).to(given.get("output_dtype") or x.dtype)
