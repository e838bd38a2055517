"""Attention through `npu_fusion_attention`."""

from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.masks import FULL, MAX_PACKED_SEQUENCES, AttentionSpec, Band, hidden_mask
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.ops.npu.limits import fusable

_MAX_HEADS = 256
_MAX_HEAD_SIZE = 768
_MAX_TOKENS = 2**20
_UNBOUNDED = 2**31 - 1
_FULL_MASK, _CAUSAL, _BAND = 1, 3, 4  # sparse modes; the last two align at the bottom right


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """The one mask that the causal and band modes take, whatever the sequence length."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(diagonal=1)


def _sparsity(bands: list[Band], window: tuple[int, int], device: torch.device) -> dict[str, Any]:
    """The operator's arguments that hide what `window` hides in these sequences."""
    if all(band.is_full for band in bands):
        return {}
    masked = {"atten_mask": _compressed_mask(device)}
    if window[1] == 0 and all(band.low == -band.sq for band in bands):
        return {**masked, "sparse_mode": _CAUSAL}
    left, right = (_UNBOUNDED if bound < 0 else bound for bound in window)
    return {**masked, "pre_tockens": left, "next_tockens": right, "sparse_mode": _BAND}


def _fused(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Call the operator, which takes equal head sizes, on [s, b, n, d] or [t, n, d] inputs."""
    heads, size, value_size = *query.shape[-2:], value.shape[-1]
    if value_size < size:
        return _fused(query, key, F.pad(value, (0, size - value_size)), **options)[..., :value_size]
    layout = "TND" if query.dim() == 3 else "SBH"
    q, k, v = (t.flatten(2) for t in (query, key, value))
    return torch.ops.npu.npu_fusion_attention(q, k, v, heads, layout, **options)[0].view(
        query.shape
    )


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    heads, size = query.shape[-2:]
    return (
        fusable(query, key, value)
        and heads <= _MAX_HEADS
        and value.shape[-1] <= size <= _MAX_HEAD_SIZE
        and max(len(query), len(key)) <= _MAX_TOKENS
    )


def bands_of(spec: AttentionSpec) -> list[Band]:
    """The band of each sequence that has any tokens."""
    spans = zip(*map(pairwise, spec.bounds), strict=True)
    return [Band.of(b - a, d - c, spec.window) for (a, b), (c, d) in spans if a < b or c < d]


def packable(bands: list[Band]) -> bool:
    """The packed layout does not allow a query that sees no key."""
    return all(band.sq and band.skv and band.high >= 0 for band in bands)


def masking(
    bands: list[Band],
    packed: bool,
    window: tuple[int, int],
    mask: Tensor | None,
    device: torch.device,
) -> tuple[dict[str, Any], Tensor | None]:
    """The operator's arguments for what is hidden, and the queries whose results must be zeroed."""
    if packed:
        lengths = {
            "actual_seq_qlen": list(accumulate(band.sq for band in bands)),
            "actual_seq_kvlen": list(accumulate(band.skv for band in bands)),
        }
        return lengths | _sparsity(bands, window, device), None
    irregular = mask is not None or bands[0].high < 0
    hidden = hidden_mask(bands[0], mask, device) if irregular else None
    if hidden is None:
        return _sparsity(bands, window, device), None
    # The operator defines no result for a query that sees no key, so its row is opened.
    blind = hidden.all(dim=3, keepdim=True)
    options = {"atten_mask": (hidden & ~blind).contiguous(), "sparse_mode": _FULL_MASK}
    return options, blind.permute(2, 0, 1, 3)


def _in_two_calls(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    middle = len(spec.bounds[0]) // 2
    outs = []
    for q, kv in ([b[: middle + 1] for b in spec.bounds], [b[middle:] for b in spec.bounds]):
        inputs = query[q[0] : q[-1]], key[kv[0] : kv[-1]], value[kv[0] : kv[-1]]
        from_zero = [n - q[0] for n in q], [n - kv[0] for n in kv]
        outs.append(attention(*inputs, spec._replace(bounds=from_zero)))
    return torch.cat(outs)


@once_per_tensor
def _masking_of(mask: Tensor, band: Band) -> tuple[dict[str, Any], Tensor | None]:
    """The operator keeps its full-size mask for the backward pass, so all layers share one."""
    with torch.inference_mode(False):
        return masking([band], False, FULL, mask, mask.device)


def attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    packed, bands = query.dim() == 3, bands_of(spec)
    if len(bands) > MAX_PACKED_SEQUENCES:
        return _in_two_calls(query, key, value, spec)
    if not fits(query, key, value) or (packed and not packable(bands)):
        return portable.attention(query, key, value, spec)
    if spec.mask is None:
        options, blind = masking(bands, packed, spec.window, None, query.device)
    else:
        options, blind = _masking_of(spec.mask, bands[0])
    out = _fused(query, key, value, scale=spec.scale, keep_prob=1 - spec.dropout_p, **options)
    return out if blind is None else out.masked_fill(blind, 0)
