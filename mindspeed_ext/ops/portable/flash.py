"""Attention: PyTorch's fused kernels on CUDA, our blockwise form elsewhere."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext.ops.masks import AttentionSpec, Band, BlockResult
from mindspeed_ext.ops.portable.blocks import segments_of
from mindspeed_ext.ops.portable.blockwise import BlockwiseAttention, Sweep

# Queries in one call of a fused kernel that needs a mask. Bounds the mask, and skips distant keys.
_MASKED_ROWS = 1024


def attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    packed = query.dim() == 3
    if packed:
        query, key, value = query[:, None], key[:, None], value[:, None]
    form = kernel_attention if query.device.type == "cuda" else BlockwiseAttention.apply
    out = form(query, key, value, spec)
    return out.squeeze(1) if packed else out


def attention_block(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> BlockResult:
    """Blockwise on every device: PyTorch's public kernels do not return their statistics."""
    sweep = Sweep.of(spec, query)
    return *sweep.block(spec.mask, query, key, value), partial(sweep.block_gradients, spec.mask)


def kernel_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention through `scaled_dot_product_attention`, one sequence at a time."""
    segments = segments_of(spec)
    sizes_q, sizes_kv = [s.band.sq for s in segments], [s.band.skv for s in segments]
    q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    sequences = zip(q.split(sizes_q, 2), k.split(sizes_kv, 2), v.split(sizes_kv, 2), strict=True)
    outs = [
        out.permute(2, 0, 1, 3)
        for segment, qkv in zip(segments, sequences, strict=True)
        for out in _sequence(*qkv, segment.band, spec)
    ]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _sequence(q: Tensor, k: Tensor, v: Tensor, band: Band, spec: AttentionSpec) -> list[Tensor]:
    """The output for one sequence in [b, n, s, d] layout, as consecutive runs of queries."""
    mask, scale, dropout_p = spec.mask, spec.scale, spec.dropout_p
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
        outs.append(_masked(part, k[:, :, keys], v[:, :, keys], hidden, spec))
    return outs


def _masked(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, spec: AttentionSpec) -> Tensor:
    if k.shape[2] == 0:
        return _without_keys(q, k, v)
    # Kernels differ on a query that sees no key, so it sees them all and its output is dropped.
    blind = hidden.all(dim=-1, keepdim=True)
    out = F.scaled_dot_product_attention(q, k, v, ~hidden | blind, spec.dropout_p, scale=spec.scale)
    return out.masked_fill(blind, 0.0)


def _without_keys(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zeros that give each input a zero gradient. The fused kernels reject empty sequences."""
    return q @ k[:, :1, :0].mT @ v[:, :1, :0]
