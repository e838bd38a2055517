"""Which launches CANN takes off the AI cores of an Atlas A2. From the op_api of its ops-math and
ops-nn, for the operators that choose by dtype.
"""

import torch

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_UP_TO_INT32 = _FLOATS | {torch.int32, torch.int8, torch.uint8}

#: By the start of a kernel's name, without "aclnn" and "Inplace": the dtypes that AI cores take.
_AI_CORE = {
    **dict.fromkeys(("Sort", "Argsort", "Topk", "Kthvalue", "Median"), _FLOATS),
    "Cumsum": _FLOATS | {torch.int32},
    **dict.fromkeys(("FloorDivide", "DivMod", "Fmod", "Scatter"), _UP_TO_INT32 | {torch.bool}),
    "IndexAdd": _FLOATS | {torch.int32, torch.int16},
    "MaskedFill": _FLOATS | {torch.int32, torch.int8, torch.bool},
    "Nonzero": _FLOATS | {torch.int8, torch.uint8, torch.bool},
    **dict.fromkeys(("Bincount", "Unique", "SearchSorted", "Randperm", "Histc"), frozenset()),
}


def slow_unit(kernel, dtype):
    """ "aclop", "AICPU", or None for an AI core. `dtype` is that of the first operand."""
    if not kernel.startswith("aclnn"):
        return "aclop"
    name = kernel.removeprefix("aclnn").removeprefix("Inplace")
    taken = next((dtypes for start, dtypes in _AI_CORE.items() if name.startswith(start)), None)
    return "AICPU" if taken is not None and dtype not in taken else None
