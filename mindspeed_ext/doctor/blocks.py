"""`ops.attention_block` as a function of one rank, so that a single device can check it."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import ops


class _InTwoBlocks(torch.autograd.Function):
    """Attention to the even keys and to the odd ones, merged by their statistics."""

    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], query: Tensor, *kv: Tensor) -> Tensor:
        ctx.halves = [(query, *(x[n::2] for x in kv)) for n in (0, 1)]
        blocks = [ops.attention_block(*half, **options) for half in ctx.halves]
        outs, lses, ctx.gradients = zip(*blocks, strict=True)
        lse = torch.logaddexp(*lses)
        out = outs[0] * (lses[0] - lse).exp() + outs[1] * (lses[1] - lse).exp()
        ctx.merged = out.to(query.dtype), lse
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shares = [
            fn(*h, *ctx.merged, grad) for fn, h in zip(ctx.gradients, ctx.halves, strict=True)
        ]
        d_query, *d_kv = zip(*shares, strict=True)
        return None, torch.add(*d_query), *(torch.stack(pair, 1).flatten(0, 1) for pair in d_kv)


def attention(*qkv: Tensor, scale: float) -> Tensor:
    return _InTwoBlocks.apply({"scale": scale}, *qkv)


def packed_attention(*qkv: Tensor, scale: float, causal: bool, cu_seqlens_q: list[int]) -> Tensor:
    assert not causal, "taking every other key would move the diagonal"
    lengths = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": [n // 2 for n in cu_seqlens_q]}
    return _InTwoBlocks.apply({"scale": scale, **lengths}, *(x[:, None] for x in qkv))[:, 0]
