"""The calls of a kernel that cover what one rank's queries see of another rank's keys."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_ext.context_parallel.documents import Documents, Run
from mindspeed_ext.ops.masks import CAUSAL, FULL, MAX_PACKED_SEQUENCES
from mindspeed_ext.ops.transfer import upload

#: How far a query sees to the left and to the right; -1 is no bound.
Window = tuple[int, int]


class Rows:
    """Rows of a rank's tensor: one span of each of some documents."""

    def __init__(self, spans: list[range], device: torch.device) -> None:
        self.spans, self._device = spans, device

    @cached_property
    def index(self) -> slice | Tensor:
        if all(one.stop == other.start for one, other in pairwise(self.spans)):
            return slice(self.spans[0].start, self.spans[-1].stop)
        return upload(
            np.concatenate([np.arange(s.start, s.stop) for s in self.spans]), self._device
        )

    @property
    def cu_seqlens(self) -> list[int] | None:
        return list(accumulate(map(len, self.spans), initial=0)) if len(self.spans) > 1 else None


class Tile(NamedTuple):
    """Within each document, `window` aligns the last query with the last key, as in `ops`."""

    queries: Rows
    keys: Rows
    window: Window


@lru_cache(maxsize=256)
def tiles(
    documents: tuple[Documents, Documents],
    window: Window,
    rank: int,
    source: int,
    size: int,
    device: torch.device,
) -> list[Tile]:
    """For the queries of `rank` and the keys of `source`. No tile has a row or column all hidden.

    Without a sliding window there is one tile for each thousand documents.
    """
    calls: dict[tuple[int, Window], list[tuple[range, range]]] = defaultdict(list)
    for queries, keys in zip(
        documents[0].runs(rank, size), documents[1].runs(source, size), strict=True
    ):
        if queries and keys:
            for number, (rows, columns, reach) in enumerate(_parts(queries, keys, window, size)):
                if rows and columns:
                    calls[number, reach].append((rows, columns))
    found = []
    for (_, reach), spans in calls.items():
        for first in range(0, len(spans), MAX_PACKED_SEQUENCES):
            of_queries, of_keys = zip(*spans[first : first + MAX_PACKED_SEQUENCES], strict=True)
            found.append(Tile(Rows(list(of_queries), device), Rows(list(of_keys), device), reach))
    return found


def _parts(
    queries: list[Run], keys: list[Run], window: Window, size: int
) -> Iterator[tuple[range, range, Window]]:
    """Rectangles of one document. Positions rise along a rank's rows, so most cases need one."""
    if window == FULL or size == 1 or (window == CAUSAL and queries == keys):
        yield _rows(queries), _rows(keys), window
    elif window == CAUSAL:
        late = [run for run in queries if run.position > keys[0].position]
        early = [run for run in keys if run.position < queries[-1].position]
        yield _rows(late), _rows(early), FULL
    else:
        yield from (_trimmed(*pair, window) for pair in product(queries, keys))


def _rows(runs: list[Run]) -> range:
    return range(runs[0].row, runs[-1].row + runs[-1].length) if runs else range(0)


def _trimmed(queries: Run, keys: Run, window: Window) -> tuple[range, range, Window]:
    """The queries that see a key, the keys that are seen, and the window between these."""
    q_end, k_end = queries.position + queries.length, keys.position + keys.length
    left, right = (max(q_end, k_end) if bound < 0 else bound for bound in window)
    q = range(max(queries.position, keys.position - right), min(q_end, k_end + left))
    k = range(max(keys.position, queries.position - left), min(k_end, q_end + right))
    left, right = left + k.stop - q.stop, right + q.stop - k.stop
    q_shift, k_shift = queries.row - queries.position, keys.row - keys.position
    return (
        range(q.start + q_shift, q.stop + q_shift),
        range(k.start + k_shift, k.stop + k_shift),
        (-1 if left >= len(k) - 1 else left, -1 if right >= len(q) - 1 else right),
    )
