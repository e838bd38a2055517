"""Attention to a part of the keys, through `npu_fusion_attention` and its softmax statistics."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.masks import BLIND, MAX_PACKED_SEQUENCES, AttentionSpec, Band, BlockResult
from mindspeed_ext.ops.npu.flash import bands_of, fits, masking, packable
from mindspeed_ext.ops.transfer import upload

_REPEATS = 8  # The operator repeats each statistic along a last dimension of this size.


def _operand(x: Tensor, size: int, packed: bool) -> Tensor:
    """[s, b, n, d] in the TND or SBH layout, with heads padded to `size`."""
    x = x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3]))
    return (x.squeeze(1) if packed else x.flatten(2)).contiguous()


@lru_cache(maxsize=64)
def _token_table(lengths: tuple[int, ...], heads: int, device: torch.device) -> Tensor:
    """For each token: the place of its first head's statistic, and the step to the next head's."""
    sizes = torch.tensor(lengths, device="cpu")
    starts, steps = (x.repeat_interleave(sizes) for x in (sizes.cumsum(0) - sizes, sizes))
    first = torch.arange(len(steps), device="cpu") + starts * (heads - 1)
    return upload(torch.stack([first, steps])[..., None], device, torch.int32)


def _places(bands: list[Band], heads: int, device: torch.device) -> Tensor:
    """Packed statistics are stored by sequence, then by head. Their places, by token and head."""
    first, step = _token_table(tuple(band.sq for band in bands), heads, device)
    return (step * torch.arange(heads, dtype=step.dtype, device=device)).add_(first).view(-1)


def _by_token(statistic: Tensor, bands: list[Band], heads: int) -> Tensor:
    """One of the operator's statistics, without its repeats, as [s, b, n, 1]."""
    if len(bands) == 1:
        return statistic.permute(2, 0, 1, 3)
    places = _places(bands, heads, statistic.device)
    return statistic.flatten().index_select(0, places).view(-1, 1, heads, 1)


def _by_head(x: Tensor, bands: list[Band]) -> Tensor:
    """The inverse of `_by_token`, with the repeats."""
    if len(bands) == 1:
        return x.permute(1, 2, 0, 3).repeat(1, 1, 1, _REPEATS)
    stored = x.new_zeros(x.numel()).index_add_(0, _places(bands, x.shape[2], x.device), x.flatten())
    return stored.view(len(x), -1, 1).repeat(1, 1, _REPEATS)


def attention_block(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> BlockResult:
    bands = bands_of(spec)
    packed = len(bands) > 1
    unpackable = packed and not (packable(bands) and len(bands) <= MAX_PACKED_SEQUENCES)
    if unpackable or not fits(query, key, value):
        return portable.attention_block(query, key, value, spec)
    scale, (heads, size) = spec.scale, query.shape[2:]
    # Called again for the gradients, so that no copy of the mask lives until then.
    hide = partial(masking, bands, packed, spec.window, spec.mask, query.device)
    common = {
        "head_num": heads,
        "input_layout": "TND" if packed else "SBH",
        "keep_prob": 1 - spec.dropout_p,
    }
    hidden, blind = hide()
    out, peak, total, _, *random = torch.ops.npu.npu_fusion_attention(
        *(_operand(x, size, packed) for x in (query, key, value)), scale=scale, **common, **hidden
    )
    out = out.view(query.shape)[..., : value.shape[3]]
    lse = _by_token(total[..., :1].log().add_(peak[..., :1]), bands, heads)
    if blind is not None:
        out, lse = out.masked_fill(blind, 0), lse.masked_fill(blind, BLIND)
    replay = dict(zip(("seed", "offset", "numels"), random, strict=True))
    return (out, lse, partial(_gradients, bands, hide, common | replay | {"scale_value": scale}))


def _gradients(
    bands: list[Band],
    hide: Callable[[], tuple[dict[str, Any], Tensor | None]],
    options: dict[str, Any],
    *tensors: Tensor,
) -> tuple[Tensor, ...]:
    """The operator's weights are exp(score - max) / sum, so the merged log stands in for both."""
    *inputs, out, lse, grad = tensors
    hidden, blind = hide()
    if blind is not None:
        lse = lse.masked_fill(blind, -BLIND)  # The opened rows weigh nothing.
    size, dtype = inputs[0].shape[3], inputs[0].dtype
    *operands, result = (_operand(x.to(dtype), size, len(bands) > 1) for x in (*inputs, grad, out))
    peak = _by_head(lse, bands)
    statistics = {"softmax_max": peak, "softmax_sum": torch.ones_like(peak), "attention_in": result}
    grads = torch.ops.npu.npu_fusion_attention_grad(*operands, **statistics, **options, **hidden)
    return tuple(
        d.view(*x.shape[:3], size)[..., : x.shape[3]] for d, x in zip(grads, inputs, strict=False)
    )
