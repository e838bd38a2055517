"""Which keys a query may see. Shared by both attention backends."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: Windows: how far a query sees to the left and to the right, where -1 is no bound.
FULL, CAUSAL = (-1, -1), (-1, 0)
#: The log of the sum of weights for a query that sees no key. Finite, so that differences are too.
BLIND = -1e30
#: The most packed sequences in one call of an NPU's kernel.
MAX_PACKED_SEQUENCES = 1024


#: What `ops.attention_block` returns.
BlockResult = tuple[Tensor, Tensor, Callable[..., tuple[Tensor, ...]]]


class AttentionSpec(NamedTuple):
    """The checked options of one attention call, as a backend receives them."""

    scale: float
    #: Causal attention has 0 on the right.
    window: tuple[int, int]
    #: With four dimensions.
    mask: Tensor | None
    #: The cumulative lengths of the queries and of the keys, packed or not.
    bounds: tuple[list[int], list[int]]
    dropout_p: float


class Band(NamedTuple):
    """Query i sees the keys j with `low <= j - i <= high`, out of `sq` queries and `skv` keys."""

    sq: int
    skv: int
    low: int
    high: int

    @classmethod
    def of(cls, sq: int, skv: int, window: tuple[int, int]) -> "Band":
        """The band of a window. A bound that hides nothing is -sq or skv."""
        left, right = window
        low, high = skv - sq - left, skv - sq + right
        return cls(
            sq,
            skv,
            -sq if left < 0 or low <= 1 - sq else low,
            skv if right < 0 or high >= skv - 1 else high,
        )

    @property
    def is_full(self) -> bool:
        return self.low == -self.sq and self.high == self.skv

    @property
    def is_lower_triangle(self) -> bool:
        """Whether query i sees exactly the keys 0 to i."""
        return self.low == -self.sq and self.high == 0

    def row_blocks(self, height: int) -> list[slice]:
        """The queries, in runs of at most `height`."""
        return [slice(row, min(row + height, self.sq)) for row in range(0, self.sq, height)]

    def keys_of(self, rows: slice) -> slice:
        """The keys that at least one of the queries `rows` sees."""
        start = max(rows.start + self.low, 0)
        return slice(start, max(min(rows.stop + self.high, self.skv), start))

    def hidden(self, rows: slice, keys: slice, device: torch.device) -> Tensor:
        """A boolean [rows, keys] block of the mask, True where hidden."""
        shape = (rows.stop - rows.start, keys.stop - keys.start)
        shift = rows.start - keys.start
        seen = torch.ones(shape, dtype=torch.bool, device=device)
        return ~seen.tril_(self.high + shift).triu_(self.low + shift)


def hidden_mask(band: Band, mask: Tensor | None, device: torch.device) -> Tensor | None:
    """`band` and `mask` as one [b or 1, 1, sq, skv] mask, True where hidden; None hides nothing."""
    if band.is_full:
        return None if mask is None else mask.expand(-1, -1, band.sq, band.skv)
    outside = band.hidden(slice(0, band.sq), slice(0, band.skv), device)
    return outside[None, None] if mask is None else mask | outside
