"""The zigzag layout: a rank holds, of each document cut into 2 x size chunks, one from each end."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.divisibility import require_divisible


class Run(NamedTuple):
    """Consecutive tokens of one document."""

    #: Where the first one is in the rank's tensor, and in the document.
    row: int
    position: int
    length: int


class Documents(NamedTuple):
    """The whole sequence, before it is cut. One that is not packed is a single document."""

    #: The tokens of each stretch that is cut by itself, with its padding and without.
    slots: tuple[int, ...]
    lengths: tuple[int, ...]
    #: Further places in the sequence where a document begins. They do not change how it is cut.
    starts: tuple[int, ...] = ()

    @classmethod
    def single(cls, tokens: int) -> "Documents":
        return cls((tokens,), (tokens,))

    @classmethod
    def packed(cls, cu_seqlens: list[int], padded: list[int], tokens: int) -> "Documents":
        """From cumulative lengths. What they leave of `tokens` is padding."""
        lengths = (*(end - start for start, end in pairwise(cu_seqlens)), 0)
        slots = tuple(end - start for start, end in pairwise([*padded, tokens]))
        fits = len(slots) == len(lengths) and all(
            0 <= length <= slot for length, slot in zip(lengths, slots, strict=True)
        )
        if not fits or cu_seqlens[0] or padded[0]:
            raise ConfigError(
                f"packed sequences with cu_seqlens {cu_seqlens}, padded to {padded}, "
                f"do not fit {tokens} tokens"
            )
        return cls(slots, lengths)

    def require_cut(self, size: int) -> None:
        """Refuse lengths that `size` ranks cannot share."""
        name = "sequence length" if len(self.slots) == 1 else "padded length of a packed sequence"
        for slot in set(self.slots):
            require_divisible(name, slot, {"2 x CP": 2 * size})

    def runs(self, rank: int, size: int) -> list[list[Run]]:
        """For each document, the real tokens that `rank` holds. They are adjacent in its tensor."""
        held, offsets = [], accumulate(self.slots, initial=0)
        for offset, slot, length in zip(offsets, self.slots, self.lengths, strict=False):
            chunk, row = slot // (2 * size), offset // size
            chunks = (row, rank * chunk), (row + chunk, slot - (rank + 1) * chunk)
            inner = slice(
                bisect_right(self.starts, offset), bisect_left(self.starts, offset + length)
            )
            for start, end in pairwise([0, *(at - offset for at in self.starts[inner]), length]):
                spans = [(r - at, max(at, start), min(at + chunk, end)) for r, at in chunks]
                held.append([Run(shift + a, a - start, b - a) for shift, a, b in spans if a < b])
        return held


@lru_cache(maxsize=64)
def positions(slots: tuple[int, ...], ranks: range, size: int) -> Tensor:
    """Where the tokens of `ranks`, one rank after another, are in the whole sequence."""
    with torch.inference_mode(False):  # A training step may be the next to use them.
        chunks = [
            part.view(2 * size, -1) for part in torch.arange(sum(slots)).split(slots) if len(part)
        ]
        return torch.cat([c[n] for rank in ranks for c in chunks for n in (rank, -1 - rank)])
