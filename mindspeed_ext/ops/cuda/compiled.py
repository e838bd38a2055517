"""Formulas that `torch.compile` turns into one pass over memory."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.ops.cuda import limits

#: Below this many elements, entering compiled code takes longer than the plain kernels do.
MIN_ELEMENTS = 1 << 22


@cache
def _has_compiler() -> bool:
    from torch.utils._triton import has_triton

    return has_triton() and torch._dynamo.is_dynamo_supported()


def pays(x: Tensor) -> bool:
    """Not in deterministic mode: the compiler times several orders of a sum, and keeps the best."""
    return (
        x.numel() >= MIN_ELEMENTS
        and x.dtype != torch.float64
        and limits.capability(x.device) >= (8, 0)
        and not torch.are_deterministic_algorithms_enabled()
        and _has_compiler()
        and not torch._dynamo.config.disable
    )


def kernel(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `formula` on its first call. It runs outside autograd."""
    build = cache(lambda: torch.compile(formula))

    @wraps(formula)
    def run(*args: Any) -> Any:
        return build()(*(x.detach() if isinstance(x, Tensor) else x for x in args))

    return run
