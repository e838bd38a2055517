"""Gradient-accumulation fusion: an operator adds weight gradients straight into `main_grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_plain(weight: Tensor) -> bool:
    """Whether it is a parameter that holds its own values, unlike those of FSDP."""
    return type(weight) is torch.nn.Parameter and not hasattr(weight, "__fsdp_param__")


def of(weights: Sequence[Any]) -> list[Tensor] | None:
    """The weights' buffers, if DDP has given each one, and no hook wants to see its gradient."""
    if any(weight._backward_hooks for weight in weights):
        return None
    managed = (
        is_plain(w) and w.requires_grad and hasattr(w, "grad_added_to_main_grad") for w in weights
    )
    return [weight.main_grad for weight in weights] if all(managed) else None


def mark_when_filled(weights: Sequence[Any], out: Tensor) -> None:
    """When `out` gets its gradient, tell DDP's hooks that the weights' `.grad` is a placeholder."""

    def mark(grad: Tensor) -> None:
        for weight in weights:
            weight.grad_added_to_main_grad = True

    if out.requires_grad:
        out.register_hook(mark)
