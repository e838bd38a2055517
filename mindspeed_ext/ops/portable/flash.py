"""Attention: PyTorch's fused kernels on CUDA, our blockwise form elsewhere."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext.ops.masks import Band
from mindspeed_ext.ops.portable.blocks import Segment
from mindspeed_ext.ops.portable.blockwise import BlockwiseAttention, Sweep

# Queries in one call of a fused kernel that needs a mask. Bounds the mask, and skips distant keys.
_MASKED_ROWS = 1024


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
    cu_seqlens_q: list[int] | None = None,
    cu_seqlens_kv: list[int] | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    packed = query.dim() == 3
    if packed:
        query, key, value = query[:, None], key[:, None], value[:, None]
    bounds = cu_seqlens_q or [0, len(query)], cu_seqlens_kv or [0, len(key)]
    segments = _segments(*bounds, causal, window)
    form = kernel_attention if query.device.type == "cuda" else BlockwiseAttention.apply
    out = form(query, key, value, segments, mask, scale, dropout_p)
    return out.squeeze(1) if packed else out


def attention_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    window: tuple[int, int] | None,
    mask: Tensor | None,
    bounds: tuple[list[int], list[int]],
    dropout_p: float,
) -> tuple[Tensor, Tensor, Callable[..., tuple[Tensor, ...]]]:
    """Blockwise on every device: PyTorch's public kernels do not return their statistics."""
    sweep = Sweep.of(_segments(*bounds, False, window), scale, dropout_p, query)
    return *sweep.block(mask, query, key, value), partial(sweep.block_gradients, mask)


def _segments(
    bounds_q: list[int], bounds_kv: list[int], causal: bool, window: tuple[int, int] | None
) -> list[Segment]:
    return [
        Segment(q0, k0, Band.of(q1 - q0, k1 - k0, causal, window))
        for (q0, q1), (k0, k1) in zip(pairwise(bounds_q), pairwise(bounds_kv), strict=True)
    ]


def kernel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: list[Segment],
    mask: Tensor | None,
    scale: float,
    dropout_p: float,
) -> Tensor:
    """Attention through `scaled_dot_product_attention`, one sequence at a time."""
    sizes_q, sizes_kv = [s.band.sq for s in segments], [s.band.skv for s in segments]
    q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    sequences = zip(q.split(sizes_q, 2), k.split(sizes_kv, 2), v.split(sizes_kv, 2), strict=True)
    outs = [
        out.permute(2, 0, 1, 3)
        for segment, qkv in zip(segments, sequences, strict=True)
        for out in _sequence(*qkv, segment.band, mask, scale, dropout_p)
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _sequence(
    q: Tensor, k: Tensor, v: Tensor, band: Band, mask: Tensor | None, scale: float, dropout_p: float
) -> list[Tensor]:
    """The output for one sequence in [b, n, s, d] layout, as consecutive runs of queries."""
    plain = mask is None and (band.is_full or (band.is_lower_triangle and band.sq == band.skv))
    heads_a_group = q.shape[1] // k.shape[1]
    # Only the flash kernel shares keys between heads. Asking it of others stores every score.
    flash = plain and q.element_size() == 2 and q.shape[-1] == v.shape[-1] <= 256
    if heads_a_group > 1 and not flash:
        k, v = (tensor.repeat_interleave(heads_a_group, dim=1) for tensor in (k, v))
    if band.sq == 0 or band.skv == 0:
        return [_without_keys(q, k, v)]
    if plain:
        causal, shared = not band.is_full, k.shape[1] != q.shape[1]
        return [
            F.scaled_dot_product_attention(
                q, k, v, None, dropout_p, causal, scale=scale, enable_gqa=shared
            )
        ]
    outs = []
    for rows, part in zip(band.row_blocks(_MASKED_ROWS), q.split(_MASKED_ROWS, 2), strict=True):
        keys = band.keys_of(rows)
        hidden = band.hidden(rows, keys, q.device)
        if mask is not None:
            hidden = hidden | mask.expand(-1, -1, band.sq, band.skv)[..., rows, keys]
        outs.append(_masked(part, k[:, :, keys], v[:, :, keys], hidden, scale, dropout_p))
    return outs


def _masked(
    q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: float, dropout_p: float
) -> Tensor:
    if k.shape[2] == 0:
        return _without_keys(q, k, v)
    # Kernels differ on a query that sees no key, so it sees them all and its output is dropped.
    blind = hidden.all(dim=-1, keepdim=True)
    out = F.scaled_dot_product_attention(q, k, v, ~hidden | blind, dropout_p, scale=scale)
    return out.masked_fill(blind, 0.0)


def _without_keys(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zeros that give each input a zero gradient. The fused kernels reject empty sequences."""
    return q @ k[:, :1, :0].mT @ v[:, :1, :0]
