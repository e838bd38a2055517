"""Attention for a CPU, a cache-sized block of scores at a time.

PyTorch's CPU flash kernel has no dropout, window or packed form, and computes much of the hidden
triangle. Here only visible keys are touched, and the backward pass recomputes each block from one
saved number a query. The arithmetic is fp32 whatever the input, and in base 2, since `exp2` is
cheaper than `exp`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops.portable.blocks import Block, Segment, cut
from mindspeed_ext.ops.portable.precision import LOG2_E, wide_dtype


def _by_head(x: Tensor, groups: int) -> Tensor:
    """A copy of [s, b, n, d] as [b * groups, s, n / groups, d], in the working precision."""
    x = x.unflatten(2, (groups, -1)).permute(1, 2, 0, 3, 4)
    return x.new_empty(x.shape, dtype=wide_dtype(x)).copy_(x).flatten(0, 1)


def _by_token(x: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `_by_head`."""
    x = x.unflatten(0, (batch, -1)).permute(2, 0, 1, 3, 4)
    out = x.new_empty(*x.shape[:2], x.shape[2] * x.shape[3], x.shape[4], dtype=dtype)
    out.view(x.shape).copy_(x)
    return out


def _rows(x: Tensor, block: Block) -> Tensor:
    """The block's queries as a view in which heads that share keys are rows of one matrix."""
    return x[block.heads, block.rows].flatten(1, 2)


def _product(left: Tensor, right: Tensor, minus: Tensor | None = None) -> Tensor:
    """`left @ right - minus`. The subtraction is free: it replaces clearing the result."""
    out = left.new_empty(*left.shape[:2], right.shape[2])  # With `out`, autocast does not apply.
    if minus is None:
        return torch.bmm(left, right, out=out)
    return torch.baddbmm(-minus, left, right, out=out)


def _scores(queries: Tensor, keys: Tensor, block: Block, minus: Tensor | None = None) -> Tensor:
    scores = _product(queries, keys.mT, minus)
    for columns, bias in block.biases:
        scores.unflatten(1, (len(bias), -1))[..., columns].add_(bias)
    return scores


class _Dropout:
    """A stream of keep masks that the backward pass replays from the same seed."""

    _LEVELS = 1 << 16  # Sixteen random bits a score: four scores a draw.

    def __init__(self, p: float, seed: int) -> None:
        dropped = min(round(p * self._LEVELS), self._LEVELS - 1)
        self.gain = self._LEVELS / (self._LEVELS - dropped)
        self._threshold = dropped - self._LEVELS // 2
        self._generator = torch.Generator().manual_seed(seed)

    def keep(self, like: Tensor) -> Tensor:
        """Ones for the scores that stay, zeros for the others."""
        words = like.new_empty(math.ceil(like.numel() / 4), dtype=torch.int64)
        words.random_(-(1 << 63), None, generator=self._generator)
        levels = words.view(torch.int16)[: like.numel()].view(like.shape)
        return levels.to(like.dtype).ge_(self._threshold)


class BlockwiseAttention(torch.autograd.Function):
    """Takes and returns [s, b, heads, d]."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: list[Segment],
        mask: Tensor | None,
        scale: float,
        dropout_p: float,
    ) -> Tensor:
        batch, groups = key.shape[1:3]
        q = _by_head(query, groups).mul_(scale * LOG2_E)
        k, v = _by_head(key, groups).squeeze(2), _by_head(value, groups).squeeze(2)
        ctx.segments, ctx.scale, ctx.groups = segments, scale, groups
        ctx.grid = len(q), q.shape[2], torch.get_num_threads()
        ctx.dropout = dropout_p and (dropout_p, int(torch.randint(1 << 62, (), device="cpu")))
        dropout = _Dropout(*ctx.dropout) if ctx.dropout else None

        out = q.new_zeros(*q.shape[:3], v.shape[2])
        peak, total = q.new_zeros(2, *q.shape[:3], 1)
        lowest = torch.finfo(q.dtype).min  # Keeps a query that sees no key from -inf minus -inf.
        for block in cut(segments, mask, *ctx.grid):
            scores = _scores(_rows(q, block), k[block.heads, block.keys], block)
            top = torch.amax(scores, 2, keepdim=True, out=_rows(peak, block)).clamp_(min=lowest)
            weights = scores.sub_(top).exp2_()
            torch.sum(weights, 2, keepdim=True, out=_rows(total, block))
            if dropout:
                weights.mul_(dropout.keep(weights))
            _rows(out, block).copy_(_product(weights, v[block.heads, block.keys]))
        total.clamp_(min=1.0)  # The largest weight is 1, so this changes only such a query.
        out.div_(total / dropout.gain if dropout else total)

        result = _by_token(out, batch, query.dtype)
        ctx.save_for_backward(q, k, v, result, peak + total.log2(), mask)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, result, log_total, mask = ctx.saved_tensors
        dropout = _Dropout(*ctx.dropout) if ctx.dropout else None
        d_out = _by_head(grad, ctx.groups)
        mean_grad = _by_head((grad.to(q.dtype) * result).sum(3, keepdim=True), ctx.groups)
        if dropout:
            d_out.mul_(dropout.gain)

        # Key and value gradients are built transposed: that product is the faster one.
        d_q, d_k, d_v = torch.zeros_like(q), k.new_zeros(k.mT.shape), v.new_zeros(v.mT.shape)
        for block in cut(ctx.segments, mask, *ctx.grid):
            queries, grads = _rows(q, block), _rows(d_out, block)
            keys, values = k[block.heads, block.keys], v[block.heads, block.keys]
            weights = kept = _scores(queries, keys, block, _rows(log_total, block)).exp2_()
            if dropout:
                kept = dropout.keep(weights).mul_(weights)
                d_scores = _product(grads, values.mT).mul_(kept)
                d_scores.addcmul_(weights, _rows(mean_grad, block), value=-1)
            else:
                d_scores = _product(grads, values.mT, _rows(mean_grad, block)).mul_(weights)
            d_v[block.heads, :, block.keys].baddbmm_(grads.mT, kept)
            d_k[block.heads, :, block.keys].baddbmm_(queries.mT, d_scores, alpha=1 / LOG2_E)
            torch.mul(_product(d_scores, keys), ctx.scale, out=_rows(d_q, block))

        by_head = d_q, d_k.mT.unsqueeze(2), d_v.mT.unsqueeze(2)
        return *(_by_token(x, grad.shape[1], grad.dtype) for x in by_head), None, None, None, None
