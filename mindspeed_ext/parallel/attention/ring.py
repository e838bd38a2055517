"""Attention to keys that pass by, merged by their softmax statistics."""

from dataclasses import dataclass
from itertools import starmap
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


class _RingAttention(torch.autograd.Function):
    """Keeps only this rank's own tensors: the backward pass sends the keys round again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, problem: Problem) -> Tensor:
        # A view would keep alive the whole tensor that it was split from.
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out = query.new_zeros(*query.shape[:3], value.shape[3], dtype=wide_dtype(query))
        log_total = torch.full_like(out[..., :1], BLIND)
        ctx.route, ctx.calls = route(problem.groups), [[] for _ in problem.groups.ring.ranks]
        for source, block in ctx.route.blocks((key, value)):
            for tile in problem.tiles(source, query.device):
                rows, columns = tile.queries.index, tile.keys.index
                part, log_part, gradients = ops.attention_block(
                    query[rows], *(x[columns] for x in block), **problem.options(tile, source)
                )
                so_far = log_total[rows]
                out[rows] = out[rows].lerp_(part.to(out.dtype), (log_part - so_far).sigmoid_())
                log_total[rows] = torch.logaddexp(so_far, log_part)
                ctx.calls[source].append((rows, columns, gradients))
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, log_total)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *merged = ctx.saved_tensors
        d_query = _zeros(query)

        def share(source: int, block: Block) -> Block:
            d_block = [_zeros(x) for x in block]
            for rows, columns, gradients in ctx.calls[source]:
                inputs = query[rows], *(x[columns] for x in block)
                d_rows, *d_columns = gradients(*inputs, *(x[rows] for x in (*merged, grad)))
                _add(d_query, rows, d_rows)
                for total, part in zip(d_block, d_columns, strict=True):
                    _add(total, columns, part)
            return d_block

        d_own = ctx.route.sum_home(starmap(share, ctx.route.blocks((key, value))))
        return *(x.to(query.dtype) for x in (d_query, *d_own)), None
