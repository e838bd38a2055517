"""Ranks arranged on a grid, and the groups that are slices of it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class Family:
    """Disjoint groups of one size: each pattern, shifted to each start.

    Patterns ascend, as a process group's ranks do. No rank list is built until it is asked for.
    """

    starts: Sequence[int]
    patterns: Sequence[Sequence[int]]

    @property
    def size(self) -> int:
        return len(self.patterns[0])

    def __len__(self) -> int:
        return len(self.starts) * len(self.patterns)

    def __iter__(self) -> Iterator[list[int]]:
        return ([start + step for step in steps] for start, steps in self._placed())

    def _placed(self) -> Iterator[tuple[int, Sequence[int]]]:
        return ((start, steps) for start in self.starts for steps in self.patterns)

    def crossing(self, devices_per_node: int) -> int:
        """How many of the groups span more than one node."""
        return sum(
            (start + steps[0]) // devices_per_node != (start + steps[-1]) // devices_per_node
            for start, steps in self._placed()
        )

    def split(self, size: int, stride: int = 1) -> "Family":
        """Cut each group into groups of `size` members that lie `stride` members apart."""
        span = size * stride
        parts = [
            steps[block + first : block + span : stride]
            for steps in self.patterns
            for block in range(0, self.size, span)
            for first in range(stride)
        ]
        return Family(self.starts, parts)

    def pick(self, *positions: int) -> "Family":
        """Keep only the members at `positions` of each group."""
        return Family(self.starts, [sorted({s[at] for at in positions}) for s in self.patterns])


@dataclass(frozen=True)
class Grid:
    """Consecutive ranks from `offset`, on axes that are listed fastest first."""

    sizes: dict[str, int]
    offset: int = 0

    def stride(self, axis: str) -> int:
        """The distance between neighbours along `axis`."""
        return prod(list(self.sizes.values())[: list(self.sizes).index(axis)])

    def coordinate(self, rank: int, axis: str) -> int:
        return (rank - self.offset) // self.stride(axis) % self.sizes[axis]

    def along(self, *axes: str) -> Family:
        """The groups whose members differ only on `axes`. An axis the grid lacks has size 1."""
        others = self.sizes.keys() - set(axes)
        return Family(self._steps(others, self.offset), [self._steps(axes, 0)])

    def _steps(self, axes: Collection[str], first: int) -> list[int]:
        steps = [first]
        for axis, size in self.sizes.items():
            if axis in axes and size > 1:
                stride = self.stride(axis)
                steps = [jump + step for jump in range(0, size * stride, stride) for step in steps]
        return steps
