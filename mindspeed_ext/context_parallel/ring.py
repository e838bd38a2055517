"""Attention to keys that pass by, merged by their softmax statistics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext import ops
from mindspeed_ext.context_parallel.documents import Documents
from mindspeed_ext.context_parallel.routes import KV, route
from mindspeed_ext.context_parallel.tiles import Tile, Window, tiles
from mindspeed_ext.ops.masks import BLIND
from mindspeed_ext.ops.portable.precision import wide_dtype
from mindspeed_ext.process_groups.groups import ContextGroups


class Zeros(NamedTuple):
    """A sum that has no terms yet."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class RingCall:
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


def attend(query: Tensor, key: Tensor, value: Tensor, call: RingCall) -> Tensor:
    """Takes and returns this rank's [s, b, heads, d]."""
    if call.groups.ring.size == 1 and len(only := call.tiles(0, query.device)) == 1:
        return _whole(query, key, value, call, *only)
    return _RingAttention.apply(query, key, value, call)


def _whole(query: Tensor, key: Tensor, value: Tensor, call: RingCall, tile: Tile) -> Tensor:
    """A ring of one merges nothing, so it can use kernels that keep their statistics private."""
    rows, columns = tile.queries.index, tile.keys.index
    inputs = _take(query, rows), _take(key, columns), _take(value, columns)
    if tile.queries.cu_seqlens:
        part = ops.attention(*(x[:, 0] for x in inputs), **call.options(tile, 0))[:, None]
    else:
        part = ops.attention(*inputs, **call.options(tile, 0))
    if len(part) == len(query):
        return part
    out = part.new_zeros(len(query), *part.shape[1:])
    out[rows] = part
    return out


def _take(x: Tensor, index: slice | Tensor) -> Tensor:
    return x[index] if isinstance(index, slice) else x.index_select(0, index)


def _add(total: Tensor | None, index: slice | Tensor, part: Tensor, zeros: Zeros) -> Tensor:
    """`total`, with `part` added to some of its rows. None is zeros, which `part` may replace."""
    if total is None and len(part) == zeros.shape[0]:
        return part.to(zeros.dtype)
    if total is None:
        total = part.new_zeros(zeros.shape, dtype=zeros.dtype)
    if isinstance(index, slice):
        total[index].add_(part)
        return total
    return total.index_add_(0, index, part.to(total.dtype))


class _Merged:
    """The attention of this rank's queries to the keys so far, and its log-sum-exp (LSE)."""

    def __init__(self, query: Tensor, value: Tensor) -> None:
        self.shape = (*query.shape[:3], value.shape[3])
        self._like = query
        self._parts: tuple[Tensor, Tensor] | None = None

    def result(self) -> tuple[Tensor, Tensor]:
        if self._parts is None:
            out = self._like.new_zeros(self.shape, dtype=wide_dtype(self._like))
            self._parts = out, torch.full_like(out[..., :1], BLIND)
        return self._parts

    def add(self, rows: slice | Tensor, part: Tensor, part_lse: Tensor) -> None:
        part = part.to(wide_dtype(part))
        if self._parts is None and len(part) == self.shape[0]:
            self._parts = part, part_lse
            return
        out, lse = (_take(x, rows) for x in self.result())
        out.lerp_(part, (part_lse - lse).sigmoid_())
        torch.logaddexp(lse, part_lse, out=lse)
        if not isinstance(rows, slice):
            for whole, taken in zip(self.result(), (out, lse), strict=True):
                whole.index_copy_(0, rows, taken)


class _RingAttention(torch.autograd.Function):
    """Keeps only this rank's own tensors: the backward pass sends the keys round again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, call: RingCall) -> Tensor:
        # A view would keep alive the whole tensor that it was split from.
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        merged = _Merged(query, value)
        ctx.route, ctx.calls = route(call.groups), [[] for _ in call.groups.ring.ranks]
        for source, block in ctx.route.blocks((key, value)):
            for tile in call.tiles(source, query.device):
                rows, columns = tile.queries.index, tile.keys.index
                inputs = _take(query, rows), *(_take(x, columns) for x in block)
                *part, gradients = ops.attention_block(*inputs, **call.options(tile, source))
                merged.add(rows, *part)
                ctx.calls[source].append((rows, columns, gradients))
        out, lse = merged.result()
        out = out.to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *merged = ctx.saved_tensors
        # A sum of two is rounded only once anyway.
        wide = sum(map(len, ctx.calls)) > 2
        like_query = Zeros(query.shape, wide_dtype(query) if wide else query.dtype)
        d_query = None

        def share(source: int, block: KV) -> KV:
            """Adds to the queries' gradient, and returns our share of the block's."""
            nonlocal d_query
            d_block: list[Tensor | None] = [None, None]
            for rows, columns, gradients in ctx.calls[source]:
                inputs = _take(query, rows), *(_take(x, columns) for x in block)
                d_rows, *d_columns = gradients(*inputs, *(_take(x, rows) for x in (*merged, grad)))
                d_query = _add(d_query, rows, d_rows, like_query)
                for n, x in enumerate(block):
                    d_block[n] = _add(d_block[n], columns, d_columns[n], Zeros(x.shape, x.dtype))
            return [
                torch.zeros_like(x) if d is None else d for x, d in zip(block, d_block, strict=True)
            ]

        d_key, d_value = ctx.route.reduce_kv_grads((key, value), share)
        d_query = torch.zeros_like(query) if d_query is None else d_query.to(query.dtype)
        return d_query, d_key, d_value, None
