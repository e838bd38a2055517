"""Packed sequences and windows, each in one call of torch's FlashAttention kernel."""

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.cuda import limits
from mindspeed_ext.ops.masks import CAUSAL, FULL, AttentionSpec
from mindspeed_ext.ops.transfer import upload

# The backward pass of larger heads needs more shared memory than other GPUs have.
_LARGEST_HEAD = {(8, 0): 256, (9, 0): 256, (10, 0): 256}
_LARGEST_HEAD_ELSEWHERE = 192


class Sequences(NamedTuple):
    """The kernel's four arguments that give the lengths. Without bounds it takes a batch."""

    bounds_q: Tensor | None
    bounds_kv: Tensor | None
    max_q: int
    max_kv: int

    @property
    def packed(self) -> bool:
        return self.bounds_q is not None


@lru_cache(maxsize=256)
def _packed(
    bounds_q: tuple[int, ...], bounds_kv: tuple[int, ...], device: torch.device
) -> Sequences:
    max_q, max_kv = (max(b - a for a, b in pairwise(ends)) for ends in (bounds_q, bounds_kv))
    on_device = upload([bounds_q, bounds_kv], device, torch.int32)
    # At 1, the kernel takes it that each sequence has exactly one query.
    return Sequences(on_device[0], on_device[1], max(max_q, 2), max_kv)


def sequences(bounds_q: list[int], bounds_kv: list[int], device: torch.device) -> Sequences:
    if len(bounds_q) == 2:
        return Sequences(None, None, bounds_q[1], bounds_kv[1])
    return _packed(tuple(bounds_q), tuple(bounds_kv), device)


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    capability = limits.capability(query.device)
    largest = _LARGEST_HEAD.get(capability, _LARGEST_HEAD_ELSEWHERE)
    return (
        capability >= (8, 0)
        and torch.backends.cuda.flash_sdp_enabled()
        and query.dtype == key.dtype == value.dtype in limits.HALVES
        and max(query.shape[-1], value.shape[-1]) <= largest
        and 0 not in (*query.shape, *value.shape)
    )


def takes_window(window: tuple[int, int], lengths: Sequences) -> bool:
    """The kernel has the number of keys stand for no bound, which more queries would overrun."""
    return window in (FULL, CAUSAL) or lengths.max_q <= lengths.max_kv


def operands(lengths: Sequences, *tensors: Tensor) -> list[Tensor]:
    """Each [s, b, n, d] as [b, s, n, d] or, packed, [s, n, d], with heads padded to one size."""
    size = max(x.shape[3] + -x.shape[3] % limits.ALIGNMENT for x in tensors)
    padded = (x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in tensors)
    return [limits.aligned(x.squeeze(1) if lengths.packed else x.transpose(0, 1)) for x in padded]


def restore(lengths: Sequences, x: Tensor, size: int) -> Tensor:
    """The inverse of `operands`."""
    x = x.unsqueeze(1) if lengths.packed else x.transpose(0, 1)
    return x if x.shape[3] == size else x[..., :size]


def options(spec: AttentionSpec) -> dict[str, Any]:
    """The kernel's windows align the last query with the last key, as ours do."""
    left, right = spec.window
    return {"scale": spec.scale, "window_size_left": left, "window_size_right": right}


def attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    window, packed = spec.window, query.dim() == 3
    # Here `scaled_dot_product_attention` chooses, and may find cuDNN's kernel faster.
    plain = not packed and (window == FULL or (window == CAUSAL and len(query) == len(key)))
    if not takes(query, key, value):
        if query.shape[-2] != key.shape[-2]:  # No other kernel shares keys between heads.
            share = query.shape[-2] // key.shape[-2]
            key, value = (x.repeat_interleave(share, dim=-2) for x in (key, value))
    elif spec.mask is None and not plain:
        lengths = sequences(*spec.bounds, query.device)
        if takes_window(window, lengths):
            inputs = (x.unsqueeze(1) if packed else x for x in (query, key, value))
            out, *_ = torch.ops.aten._flash_attention_forward(
                *operands(lengths, *inputs), *lengths, spec.dropout_p, False, False, **options(spec)
            )
            out = restore(lengths, out, value.shape[-1])
            return out.squeeze(1) if packed else out
    return portable.attention(query, key, value, spec)
