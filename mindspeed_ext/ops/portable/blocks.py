"""Cuts the score matrix into the blocks that blockwise attention visits, skipping hidden keys."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_ext.ops.masks import AttentionSpec, Band

# Scores that one thread handles at a time: enough to hide Python, few enough to stay in cache.
_BLOCK_ELEMENTS = 1 << 19


class Segment(NamedTuple):
    """One sequence: where its queries and keys start, and which of its keys each query sees."""

    first_query: int
    first_key: int
    band: Band


class Block(NamedTuple):
    """A run of queries against all the keys they see, for some (batch, key head) pairs."""

    heads: slice
    rows: slice
    keys: slice
    #: Columns of the block that hold hidden keys, each with a [rows, 1, columns] bias of 0 or -inf.
    biases: list[tuple[slice, Tensor]]


def segments_of(spec: AttentionSpec) -> list[Segment]:
    return [
        Segment(q0, k0, Band.of(q1 - q0, k1 - k0, spec.window))
        for (q0, q1), (k0, k1) in zip(*map(pairwise, spec.bounds), strict=True)
    ]


def _size(span: slice) -> int:
    return span.stop - span.start


def _shift(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _bias(hidden: Tensor) -> Tensor:
    return torch.where(hidden, -torch.inf, 0.0).unsqueeze(1)


@lru_cache(maxsize=256)
def _edge_bias(band: Band, device: torch.device) -> Tensor:
    return _bias(band.hidden(slice(0, band.sq), slice(0, band.skv), device))


def _band_biases(
    band: Band, rows: slice, keys: slice, device: torch.device
) -> list[tuple[slice, Tensor]]:
    """Biases for the band's two slanted edges. The keys between them need none."""
    left = slice(keys.start, min(rows.stop - 1 + band.low, keys.stop))
    right = slice(max(rows.start + band.high + 1, left.stop, keys.start), keys.stop)
    biases = []
    for edge in (left, right):
        if _size(edge) > 0:
            height, width, shift = _size(rows), _size(edge), rows.start - edge.start
            low, high = max(band.low + shift, -height), min(band.high + shift, width)
            bias = _edge_bias(Band(height, width, low, high), device)
            biases.append((_shift(edge, -keys.start), bias))
    return biases


def _span_of(flags: Tensor) -> slice:
    """From the first set flag to the last."""
    where = flags.nonzero()
    return slice(int(where[0]), int(where[-1]) + 1) if len(where) else slice(0, 0)


def _visible(
    band: Band, rows: slice, mask: Tensor | None, device: torch.device
) -> tuple[slice, list[tuple[slice, Tensor]]]:
    """The keys that `rows` see under the band and a [sq, skv] mask, and the biases for them."""
    keys = band.keys_of(rows)
    if mask is None:
        return keys, _band_biases(band, rows, keys, device)
    hidden = mask[rows, keys].view(torch.uint8)  # Reductions over bytes are vectorised.
    seen = _span_of(hidden.amin(dim=0) == 0)
    mixed = _span_of(hidden[:, seen].amax(dim=0))
    keys = _shift(seen, keys.start)
    bias = _bias(mask[rows, _shift(mixed, keys.start)])
    return keys, [*_band_biases(band, rows, keys, device), (mixed, bias)]


def cut(
    segments: list[Segment],
    mask: Tensor | None,
    heads: int,
    heads_a_group: int,
    threads: int,
    device: torch.device,
) -> Iterator[Block]:
    """The blocks for `heads` (batch, key head) pairs. The same arguments give the same blocks."""
    for first_query, first_key, band in segments:
        masks = [None] if mask is None else mask.expand(-1, -1, band.sq, band.skv)[:, 0].unbind()
        share = heads // len(masks)
        # Short blocks waste less on the band's edges; tall ones multiply faster.
        height = 64 if min(band.high - band.low, band.skv) <= 1024 else 128
        for rows in band.row_blocks(max(height // heads_a_group, 16)):
            for index, sample_mask in enumerate(masks):
                keys, biases = _visible(band, rows, sample_mask, device)
                if _size(keys) == 0:
                    continue
                scores_a_head = _size(rows) * heads_a_group * _size(keys)
                step = max(_BLOCK_ELEMENTS // scores_a_head, 1) * threads
                where = _shift(rows, first_query), _shift(keys, first_key)
                end = (index + 1) * share
                for head in range(index * share, end, step):
                    yield Block(slice(head, min(head + step, end)), *where, biases)
