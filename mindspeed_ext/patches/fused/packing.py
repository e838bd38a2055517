"""Megatron's packed sequences, which may have padding after each sequence."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.memo import once_per_tensor


@once_per_tensor
def on_host(cu_seqlens: Tensor) -> list[int]:
    return cu_seqlens.flatten().tolist()


def _real_rows(x: Tensor, cu_seqlens: Tensor, padded: Tensor | None) -> Tensor | None:
    """The rows of `x` that are not padding, or None if they all are real."""
    bounds = on_host(cu_seqlens)
    slots = bounds if padded is None else on_host(padded)
    if slots == bounds and bounds[-1] == len(x):
        return None
    lengths = [end - start for start, end in pairwise(bounds)]
    room = [end - start for start, end in pairwise(slots)]
    fits = len(room) == len(lengths) and all(
        0 <= n <= m for n, m in zip(lengths, room, strict=True)
    )
    if not fits or slots[-1] > len(x):
        raise ConfigError(
            f"packed sequences with cu_seqlens {bounds}, padded to {slots}, "
            f"do not fit {len(x)} tokens"
        )
    runs = [torch.arange(start, start + n) for start, n in zip(slots, lengths, strict=False)]
    return torch.cat(runs).to(x.device)


def attend_packed(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, packing: Any
) -> Tensor:
    """Run `attend` on the real tokens of [t, heads, d] inputs. Padding gives zeros."""
    tokens = len(query)
    rows_q = _real_rows(query, packing.cu_seqlens_q, packing.cu_seqlens_q_padded)
    rows_kv = _real_rows(key, packing.cu_seqlens_kv, packing.cu_seqlens_kv_padded)
    if rows_q is not None:
        query = query.index_select(0, rows_q)
    if rows_kv is not None:
        key, value = key.index_select(0, rows_kv), value.index_select(0, rows_kv)
    out = attend(
        query,
        key,
        value,
        cu_seqlens_q=on_host(packing.cu_seqlens_q),
        cu_seqlens_kv=on_host(packing.cu_seqlens_kv),
    )
    return (
        out if rows_q is None else out.new_zeros(tokens, *out.shape[1:]).index_copy_(0, rows_q, out)
    )
