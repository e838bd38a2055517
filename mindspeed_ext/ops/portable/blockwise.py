"""Attention for a CPU, a cache-sized block of scores at a time.

PyTorch's CPU flash kernel has no dropout, window or packed form, and computes much of the hidden
triangle. Here only visible keys are touched, and the backward pass recomputes each block from one
saved number a query. The arithmetic is fp32 whatever the input, and in base 2, since `exp2` is
cheaper than `exp`. Other devices come here only for `ops.attention_block`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops.masks import BLIND, AttentionSpec
from mindspeed_ext.ops.portable import cpu_kernel
from mindspeed_ext.ops.portable.blocks import Block, Segment, cut, segments_of
from mindspeed_ext.ops.portable.precision import LOG2_E, wide_dtype

# An accelerator takes blocks as large as this many threads of a CPU would share.
_DEVICE_THREADS = 64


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

    def __init__(self, p: float, seed: int, device: torch.device) -> None:
        dropped = min(round(p * self._LEVELS), self._LEVELS - 1)
        self.gain = self._LEVELS / (self._LEVELS - dropped)
        self._threshold = dropped - self._LEVELS // 2
        self._generator = torch.Generator(device).manual_seed(seed)

    def keep(self, like: Tensor) -> Tensor:
        """Ones for the scores that stay, zeros for the others."""
        words = like.new_empty(math.ceil(like.numel() / 4), dtype=torch.int64)
        words.random_(-(1 << 63), None, generator=self._generator)
        levels = words.view(torch.int16)[: like.numel()].view(like.shape)
        return levels.to(like.dtype).ge_(self._threshold)


def _inputs(
    query: Tensor, key: Tensor, value: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    groups = key.shape[2]
    q = _by_head(query, groups).mul_(scale * LOG2_E)
    return q, _by_head(key, groups).squeeze(2), _by_head(value, groups).squeeze(2)


@dataclass(frozen=True)
class Sweep:
    """One visit to the visible blocks. The backward pass repeats it, dropout included."""

    segments: list[Segment]
    scale: float
    dropout_p: float
    seed: int
    threads: int

    @classmethod
    def of(cls, spec: AttentionSpec, like: Tensor) -> "Sweep":
        seed = int(torch.randint(1 << 62, (), device=like.device)) if spec.dropout_p else 0
        threads = torch.get_num_threads() if like.is_cpu else _DEVICE_THREADS
        return cls(segments_of(spec), spec.scale, spec.dropout_p, seed, threads)

    def _start(self, q: Tensor, mask: Tensor | None) -> tuple[Iterator[Block], _Dropout | None]:
        dropout = _Dropout(self.dropout_p, self.seed, q.device) if self.dropout_p else None
        return cut(self.segments, mask, len(q), q.shape[2], self.threads, q.device), dropout

    def _takes_kernel(self, q: Tensor, v: Tensor, mask: Tensor | None) -> bool:
        plain = mask is None and not self.dropout_p and len(self.segments) == 1
        return plain and cpu_kernel.pays(self.segments[0].band, q, v)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the base-2 logarithm of each query's sum of weights, both by head."""
        if self._takes_kernel(q, v, mask):
            return cpu_kernel.forward(self.segments[0].band, q, k, v)
        blocks, dropout = self._start(q, mask)
        out, total = q.new_zeros(*q.shape[:3], v.shape[2]), q.new_zeros(*q.shape[:3], 1)
        peak = torch.full_like(total, BLIND * LOG2_E)
        for block in blocks:
            scores = _scores(_rows(q, block), k[block.heads, block.keys], block)
            top = torch.amax(scores, 2, keepdim=True, out=_rows(peak, block))
            weights = scores.sub_(top.clamp_(min=BLIND * LOG2_E)).exp2_()
            torch.sum(weights, 2, keepdim=True, out=_rows(total, block))
            if dropout:
                weights.mul_(dropout.keep(weights))
            _rows(out, block).copy_(_product(weights, v[block.heads, block.keys]))
        total.clamp_(min=1.0)  # The largest weight is 1, so this changes only a blind query.
        return out.div_(total / dropout.gain if dropout else total), peak + total.log2()

    def backward(
        self,
        inputs: tuple[Tensor, ...],
        mask: Tensor | None,
        result: Tensor,
        lse: Tensor,
        grad: Tensor,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        """The three gradients by token. `inputs` and `lse` are by head."""
        (q, _, v), batch = inputs, grad.shape[1]
        groups = len(q) // batch
        d_out = _by_head(grad, groups)
        if self._takes_kernel(q, v, mask):
            band, out = self.segments[0].band, _by_head(result, groups)
            by_head = cpu_kernel.backward(band, inputs, out, lse, d_out)
            by_head[0].mul_(self.scale * LOG2_E)
        else:
            mean_grad = _by_head((grad.to(q.dtype) * result).sum(3, keepdim=True), groups)
            by_head = self._backward_by_blocks(inputs, mask, mean_grad, lse, d_out)
        return tuple(_by_token(x, batch, dtype) for x in by_head)

    def _backward_by_blocks(
        self,
        inputs: tuple[Tensor, ...],
        mask: Tensor | None,
        mean_grad: Tensor,
        lse: Tensor,
        d_out: Tensor,
    ) -> tuple[Tensor, ...]:
        q, k, v = inputs
        blocks, dropout = self._start(q, mask)
        if dropout:
            d_out.mul_(dropout.gain)

        # Key and value gradients are built transposed: that product is the faster one.
        d_q, d_k, d_v = torch.zeros_like(q), k.new_zeros(k.mT.shape), v.new_zeros(v.mT.shape)
        for block in blocks:
            queries, grads = _rows(q, block), _rows(d_out, block)
            keys, values = k[block.heads, block.keys], v[block.heads, block.keys]
            weights = kept = _scores(queries, keys, block, _rows(lse, block)).exp2_()
            if dropout:
                kept = dropout.keep(weights).mul_(weights)
                d_scores = _product(grads, values.mT).mul_(kept)
                d_scores.addcmul_(weights, _rows(mean_grad, block), value=-1)
            else:
                d_scores = _product(grads, values.mT, _rows(mean_grad, block)).mul_(weights)
            d_v[block.heads, :, block.keys].baddbmm_(grads.mT, kept)
            d_k[block.heads, :, block.keys].baddbmm_(queries.mT, d_scores, alpha=1 / LOG2_E)
            torch.mul(_product(d_scores, keys), self.scale, out=_rows(d_q, block))

        return d_q, d_k.mT.unsqueeze(2), d_v.mT.unsqueeze(2)

    def block(
        self, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`forward` for [s, b, heads, d], with a natural logarithm, in the working precision."""
        out, lse = self.forward(*_inputs(query, key, value, self.scale), mask)
        out, lse = (_by_token(x, query.shape[1], x.dtype) for x in (out, lse))
        return out, lse.div_(LOG2_E)

    def block_gradients(self, mask: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        query, key, value, out, lse, grad = tensors
        inputs = _inputs(query, key, value, self.scale)
        lse = _by_head(lse, key.shape[2]).mul_(LOG2_E)
        return self.backward(inputs, mask, out, lse, grad, lse.dtype)


class BlockwiseAttention(torch.autograd.Function):
    """Takes and returns [s, b, heads, d]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        ctx.sweep, mask = Sweep.of(spec, query), spec.mask
        inputs = _inputs(query, key, value, spec.scale)
        out, lse = ctx.sweep.forward(*inputs, mask)
        result = _by_token(out, query.shape[1], query.dtype)
        ctx.save_for_backward(*inputs, mask, result, lse)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return *ctx.sweep.backward(saved[:3], *saved[3:], grad, grad.dtype), None
