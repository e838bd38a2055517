"""Attention."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext.ops.masks import Band, hidden_mask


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
    if cu_seqlens_q and cu_seqlens_kv:
        return torch.cat(
            [
                attention(
                    query[a:b, None],
                    key[c:d, None],
                    value[c:d, None],
                    scale=scale,
                    causal=causal,
                    window=window,
                    dropout_p=dropout_p,
                )[:, 0]
                for (a, b), (c, d) in zip(
                    pairwise(cu_seqlens_q), pairwise(cu_seqlens_kv), strict=True
                )
            ]
        )
    hidden = hidden_mask(Band.of(len(query), len(key), causal, window), mask, query.device)
    q, k, v = (t.permute(1, 2, 0, 3) for t in (query, key, value))
    seen = None if hidden is None else ~hidden
    out = F.scaled_dot_product_attention(q, k, v, seen, dropout_p, scale=scale, enable_gqa=True)
    return out.permute(2, 0, 1, 3)
