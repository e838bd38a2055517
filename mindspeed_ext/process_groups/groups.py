"""Process groups as the computation sees them: with their ranks, and this rank's place."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GroupInfo:
    #: Global ranks, ascending.
    ranks: tuple[int, ...]
    #: This rank's place among them.
    index: int
    #: None for a group of one that has no group of its own.
    group: Any = None
    #: Under an overlap flag, a second group. It may have more members, so name peers globally.
    overlap_group: Any = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def peer(self, steps: int) -> int:
        """The global rank that lies `steps` further round the group."""
        return self.ranks[(self.index + steps) % self.size]

    def part(
        self, size: int, stride: int = 1, group: Any = None, overlap_group: Any = None
    ) -> "GroupInfo":
        """This rank's group when this one is cut as `Family.split` cuts."""
        index = self.index // stride % size
        first = self.index - index * stride
        ranks = self.ranks[first : first + size * stride : stride]
        return GroupInfo(ranks, index, group, overlap_group)


@dataclass(frozen=True)
class ContextGroups:
    """The ranks that share a sequence in one attention layer.

    `whole.index` is `ring.index * ulysses.size + ulysses.index`.
    """

    #: One of `context_parallel.flags.KINDS`.
    kind: str
    whole: GroupInfo
    ulysses: GroupInfo
    ring: GroupInfo
    #: A run of the ring's neighbours, for the double ring.
    window: GroupInfo

    def across_windows(self, shift: int) -> list[int]:
        """The ranks met by moving one window, and `shift` places within it, until they repeat.

        The list starts in the first window.
        """
        size, places = self.window.size, [self.ring.index]
        while True:
            window, offset = divmod(places[-1], size)
            place = (window + 1) * size % self.ring.size + (offset + shift) % size
            if place == places[0]:
                first = places.index(min(places))
                return [self.ring.ranks[at] for at in places[first:] + places[:first]]
            places.append(place)
