"""Describe a layout in words whose length does not grow with the world."""

from collections.abc import Sequence
from itertools import pairwise

from mindspeed_ext.process_groups.grid import Family, Grid
from mindspeed_ext.process_groups.layout import Layout


def headline(layout: Layout) -> str:
    dense, expert = _axes(layout.dense), _axes(layout.expert)
    return f"World size {layout.world_size}: dense {dense}; experts {expert}"


def _axes(grid: Grid) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in grid.sizes.items())


def shorten(ranks: Sequence[int]) -> str:
    """A rank list in a few characters: `0-7`, `0-56 by 8`, or its two ends."""
    steps = {after - before for before, after in pairwise(ranks)}
    if len(ranks) > 2 and len(steps) == 1:
        step = steps.pop()
        return f"{ranks[0]}-{ranks[-1]}" + (f" by {step}" if step > 1 else "")
    shown = ranks if len(ranks) <= 6 else [*ranks[:3], "...", ranks[-1]]
    return ",".join(map(str, shown))


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    short = shorten(ranks)
    return f"{len(ranks)} ranks [{short}]" if "..." in short else f"ranks [{short}]"


def describe(family: Family) -> str:
    """How many groups of what size, and the first one's ranks."""
    return f"{len(family)} x {family.size} ranks, first [{shorten(next(iter(family)))}]"
