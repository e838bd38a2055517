"""Packed sequences: Megatron's, which may have padding after each, and a microbatch's documents."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindspeed_ext.context_parallel.documents import Documents, positions
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.ops.transfer import upload


@once_per_tensor
def on_host(cu_seqlens: Tensor) -> list[int]:
    return cu_seqlens.flatten().tolist()


def is_bounds(mask: Tensor | None) -> bool:
    """Whether the mask argument holds cumulative lengths, as under `--reset-attention-mask`."""
    return mask is not None and mask.dim() == 1 and mask.dtype == torch.int64


def document_bounds(mask: Tensor | None, query: Tensor, ranks: int = 1) -> list[int] | None:
    """Those lengths, if it does. `ranks` share each sample of `query` [s, b, n, d]."""
    if not is_bounds(mask):
        return None
    bounds, length, samples = on_host(mask), len(query) * ranks, query.shape[1]
    if bounds[-1] != length * samples:
        raise ConfigError(
            f"--reset-attention-mask found the documents of a batch of {bounds[-1]} tokens, but "
            f"attention got {samples} x {length}; give the model an attention_mask that fits"
        )
    return bounds


def end_to_end(x: Tensor) -> Tensor:
    """[s, b, ...] as [b x s, ...], one sample after another."""
    return x.transpose(0, 1).flatten(0, 1)


def side_by_side(x: Tensor, samples: int) -> Tensor:
    """The inverse of `end_to_end`."""
    return x.unflatten(0, (samples, -1)).transpose(0, 1)


def _real_rows(x: Tensor, cu_seqlens: Tensor, padded: Tensor | None) -> Tensor | None:
    """The rows of `x` that are not padding, or None if they all are real."""
    return _rows(cu_seqlens, on_host(cu_seqlens if padded is None else padded), len(x), x.device)


@once_per_tensor
def _rows(cu_seqlens: Tensor, slots: list[int], tokens: int, device: torch.device) -> Tensor | None:
    bounds = on_host(cu_seqlens)
    if slots == bounds and bounds[-1] == tokens:
        return None
    lengths = Documents.packed(bounds, slots, tokens).lengths
    runs = [np.arange(start, start + n) for start, n in zip(slots, lengths, strict=True)]
    return upload(np.concatenate(runs), device)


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
    if rows_q is None:
        return out
    return out.new_zeros(tokens, *out.shape[1:]).index_copy_(0, rows_q, out)


def packed_indices(cu_seqlens: Tensor, tokens: int, size: int, rank: int) -> Tensor:
    """The tokens that `rank` takes from a packed batch, given its padded cumulative lengths."""
    bounds = on_host(cu_seqlens)
    documents = Documents.packed(bounds, bounds, tokens)
    documents.require_cut(size)
    indices = positions(documents.slots, range(rank, rank + 1), size)
    return upload(indices.clone(), cu_seqlens.device)
