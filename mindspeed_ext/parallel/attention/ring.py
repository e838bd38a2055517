"""Attention to keys that pass by, merged by their softmax statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext import ops
from mindspeed_ext.ops.masks import BLIND
from mindspeed_ext.ops.portable.precision import wide_dtype
from mindspeed_ext.parallel.attention.documents import Documents
from mindspeed_ext.parallel.attention.routes import Block, route
from mindspeed_ext.parallel.attention.tiles import Tile, Window, tiles
from mindspeed_ext.parallel.groups import ContextGroups

#: For each rank's block, the kernel's calls: their rows, columns and function for the gradients.
Calls = list[list[tuple[slice | Tensor, slice | Tensor, Callable[..., tuple[Tensor, ...]]]]]


@dataclass(frozen=True)
class Problem:
    """All of one call but its queries, keys and values."""

    groups: ContextGroups
    #: Of the queries, and of the keys.
    documents: tuple[Documents, Documents]
    window: Window
    #: [b or 1, 1, this rank's queries, the keys of each rank of the ring in turn].
    mask: Tensor | None
    scale: float
    dropout_p: float

    def tiles(self, source: int, device: torch.device) -> list[Tile]:
        ring = self.groups.ring
        return tiles(self.documents, self.window, ring.index, source, ring.size, device)

    def options(self, tile: Tile, source: int) -> dict[str, Any]:
        """The operator's arguments for one tile."""
        mask = self.mask
        if mask is not None:
            mask = mask.chunk(self.groups.ring.size, 3)[source]
            mask = mask[:, :, tile.queries.index, tile.keys.index]
        return {
            "scale": self.scale,
            "window": tile.window,
            "mask": mask,
            "cu_seqlens_q": tile.queries.cu_seqlens,
            "cu_seqlens_kv": tile.keys.cu_seqlens,
            "dropout_p": self.dropout_p,
        }


def attend(query: Tensor, key: Tensor, value: Tensor, problem: Problem) -> Tensor:
    """Takes and returns this rank's [s, b, heads, d]."""
    if problem.groups.ring.size == 1 and (only := problem.tiles(0, query.device)):
        return _whole(query, key, value, problem, *only)
    return _RingAttention.apply(query, key, value, problem)


def _whole(query: Tensor, key: Tensor, value: Tensor, problem: Problem, tile: Tile) -> Tensor:
    """A ring of one merges nothing, so it can use kernels that keep their statistics private."""
    rows, columns = tile.queries.index, tile.keys.index
    inputs = query[rows], key[columns], value[columns]
    if tile.queries.cu_seqlens:
        part = ops.attention(*(x[:, 0] for x in inputs), **problem.options(tile, 0))[:, None]
    else:
        part = ops.attention(*inputs, **problem.options(tile, 0))
    if len(part) == len(query):
        return part
    out = part.new_zeros(len(query), *part.shape[1:])
    out[rows] = part
    return out


def _add(total: Tensor, index: slice | Tensor, part: Tensor) -> None:
    if isinstance(index, slice):
        total[index].add_(part)
    else:
        total.index_add_(0, index, part.to(total.dtype))


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=wide_dtype(like))


def _halves(query: Tensor, key: Tensor) -> list[tuple[slice, slice]]:
    """The query heads and key heads that go round together. Halves halve all that is in flight."""
    heads, sharing = key.shape[2], query.shape[2] // key.shape[2]
    bounds = pairwise(sorted({0, heads // 2, heads}))
    return [(slice(a * sharing, b * sharing), slice(a, b)) for a, b in bounds]


def _heads(heads: slice, *tensors: Tensor) -> list[Tensor]:
    return [x[:, :, heads] for x in tensors]


def _merge(problem: Problem, block: Block, query: Tensor, out: Tensor, log_total: Tensor) -> Calls:
    """Merges into `out` and `log_total` what `query` sees of every rank's block."""
    calls: Calls = [[] for _ in problem.groups.ring.ranks]
    for source, theirs in route(problem.groups).blocks(block):
        for tile in problem.tiles(source, query.device):
            rows, columns = tile.queries.index, tile.keys.index
            part, log_part, gradients = ops.attention_block(
                query[rows], *(x[columns] for x in theirs), **problem.options(tile, source)
            )
            so_far = log_total[rows]
            out[rows] = out[rows].lerp_(part.to(out.dtype), (log_part - so_far).sigmoid_())
            log_total[rows] = torch.logaddexp(so_far, log_part)
            calls[source].append((rows, columns, gradients))
    return calls


def _share(calls: Calls, by_query: Sequence[Tensor], source: int, block: Block) -> Block:
    """Adds to the queries' gradient, and returns our share of the block's."""
    d_query, query, *merged = by_query
    parts = []
    for rows, columns, gradients in calls[source]:
        inputs = query[rows], *(x[columns] for x in block)
        d_rows, *d_columns = gradients(*inputs, *(x[rows] for x in merged))
        _add(d_query, rows, d_rows)
        parts.append((columns, d_columns))
    d_block = [_zeros(x) for x in block]  # Only now, when the kernel has freed its memory.
    for columns, d_columns in parts:
        for total, part in zip(d_block, d_columns, strict=True):
            _add(total, columns, part)
    return d_block


class _RingAttention(torch.autograd.Function):
    """Keeps only this rank's own tensors: the backward pass sends the keys round again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, problem: Problem) -> Tensor:
        # A view would keep alive the whole tensor that it was split from.
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out = query.new_zeros(*query.shape[:3], value.shape[3], dtype=wide_dtype(query))
        log_total = torch.full_like(out[..., :1], BLIND)
        ctx.route = route(problem.groups)
        ctx.calls = [
            _merge(problem, _heads(of_key, key, value), *_heads(of_query, query, out, log_total))
            for of_query, of_key in _halves(query, key)
        ]
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, log_total)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *merged = ctx.saved_tensors
        d_query, halves = _zeros(query), []
        for (of_query, of_key), calls in zip(_halves(query, key), ctx.calls, strict=True):
            share = partial(_share, calls, _heads(of_query, d_query, query, *merged, grad))
            d_own = ctx.route.sum_home(_heads(of_key, key, value), share)
            halves.append([x.to(query.dtype) for x in d_own])
        d_key, d_value = (torch.cat(parts, 2) for parts in zip(*halves, strict=True))
        return d_query.to(query.dtype), d_key, d_value, None
