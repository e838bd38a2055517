"""Two costs that only a CPU pays: page faults, and emulated half-precision products."""

import ctypes
import functools
import mmap
import platform
from typing import Any

from torch import Tensor

from mindspeed_ext.ops.portable.precision import matmul_dtype
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MADV_HUGEPAGE = 14  # from Linux's mman.h
_HUGE_PAGE_BYTES = 1 << 30


@PATCHES.wrap(
    "megatron.core.transformer.transformer_block.TransformerBlock.__init__",
    reason="glibc returns large tensors to the system, so every step faults their pages in again.",
)
def keep_freed_memory(original: Call, *args: Any, **kwargs: Any) -> None:
    if platform.libc_ver()[0] == "glibc":
        _tune_heap()
    original(*args, **kwargs)


@functools.cache
def _tune_heap() -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Grow the heap by untouched address space, and ask for huge pages there. Later tensors are
    # cut from it, and products that stride across them miss the TLB far less often.
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(_HUGE_PAGE_BYTES)):
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(_HUGE_PAGE_BYTES), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


@PATCHES.wrap(
    "megatron.core.tensor_parallel.layers.linear_with_grad_accumulation_and_async_allreduce",
    reason="Without half-precision instructions, an fp32 product is many times faster.",
)
def widen_linear(original: Call, *args: Any, **kwargs: Any) -> Tensor:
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
