"""Which part of a tensor passes between which two ranks. Both ends work out the same answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from mindspeed_ext.dist_train.message import Leaf
from mindspeed_ext.dist_train.placement import Side

#: A dimension's stretches of the replica's whole tensor, in the order that a rank holds them.
Runs = list[range]


class Overlap(NamedTuple):
    """A box of one tensor, and where it lies at either end."""

    shape: tuple[int, ...]
    in_source: tuple[slice, ...]
    #: Counted from the first entry that the target rank gets from this source replica.
    in_target: tuple[slice, ...]


@dataclass(frozen=True)
class Routes:
    source: Side
    target: Side

    def meet(self, source_dp: int, target_dp: int) -> bool:
        """Whether two replicas have samples in common."""
        ours, theirs = self.source.dp, self.target.dp
        return (
            source_dp * theirs < (target_dp + 1) * ours
            and target_dp * ours < (source_dp + 1) * theirs
        )

    def receivers(self, sender: int) -> list[int]:
        """In ascending order, the ranks at the other end that have samples in common with it."""
        dp, target = self.source.place(sender)[0], self.target
        return sorted(r for r in target.ranks if self.meet(dp, target.place(r)[0]))

    def senders(self, receiver: int) -> list[int]:
        dp, source = self.target.place(receiver)[0], self.source
        return sorted(r for r in source.ranks if self.meet(source.place(r)[0], dp))

    def speaks(self, sender: int, receiver: int, split: tuple[str, ...] = ()) -> bool:
        """Whether, of the ranks that hold the same as `sender`, it is the one to send it."""
        (_, cp, tp), (_, to_cp, to_tp) = self.source.place(sender), self.target.place(receiver)
        return ("cp" in split or cp == to_cp % self.source.cp) and (
            "sp" in split or tp == to_tp % self.source.tp
        )

    def forward(self, leaf: Leaf, samples: int, sender: int, receiver: int) -> list[Overlap]:
        if not self.speaks(sender, receiver, leaf.split):
            return []
        return self._blocks(leaf, samples, sender, receiver)

    def backward(self, leaf: Leaf, samples: int, sender: int, receiver: int) -> list[Overlap]:
        """The parts whose gradient `receiver` returns to `sender`.

        TP ranks that hold the same have the same gradient, so one answers. CP ranks each have a
        term of it, so all do.
        """
        tp, to_tp = self.source.place(sender)[2], self.target.place(receiver)[2]
        if leaf.needs_gradient and ("sp" in leaf.deliver or to_tp == tp % self.target.tp):
            return self._blocks(leaf, samples, sender, receiver)
        return []

    def wanted(self, leaf: Leaf, samples: int, sender: int, receiver: int) -> list[Runs]:
        """What `receiver` takes of the whole tensor of the replica of `sender`."""
        runs = _held(leaf, self.target, receiver, leaf.deliver)
        if leaf.batch_dim is not None:
            share = samples * self.source.dp // self.target.dp
            first = self.target.place(receiver)[0] * share - self.source.place(sender)[0] * samples
            ends = max(first, 0), min(first + share, samples)
            rows = ends if leaf.counts is None else [sum(leaf.counts[:end]) for end in ends]
            runs[leaf.batch_dim] = [range(*rows)]
        return runs

    def _blocks(self, leaf: Leaf, samples: int, sender: int, receiver: int) -> list[Overlap]:
        held = _held(leaf, self.source, sender, leaf.split)
        wanted = self.wanted(leaf, samples, sender, receiver)
        blocks = []
        for box in product(*map(_overlaps, held, wanted)):
            shape = tuple(at.stop - at.start for at, _ in box)
            blocks.append(Overlap(shape, tuple(at for at, _ in box), tuple(to for _, to in box)))
        return [block for block in blocks if prod(block.shape)]


def _held(leaf: Leaf, side: Side, rank: int, axes: tuple[str, ...]) -> list[Runs]:
    runs = [[range(size)] for size in leaf.shape]
    if axes:
        runs[leaf.sequence_dim] = _sequence(leaf.shape[leaf.sequence_dim], side, rank, axes)
    return runs


def _sequence(length: int, side: Side, rank: int, axes: tuple[str, ...]) -> Runs:
    """Megatron gives a CP rank two mirrored chunks, and its TP ranks equal stretches of those."""
    _, cp, tp = side.place(rank)
    runs = [range(length)]
    if "cp" in axes and side.cp > 1:
        size = length // (2 * side.cp)
        runs = [range(n * size, (n + 1) * size) for n in (cp, 2 * side.cp - 1 - cp)]
    if "sp" in axes:
        size = sum(map(len, runs)) // side.tp
        runs = [run[max(tp * size - at, 0) : max((tp + 1) * size - at, 0)] for at, run in _at(runs)]
    return runs


def _at(runs: Runs) -> Iterator[tuple[int, range]]:
    """Each run, with its position in the rank's own tensor."""
    at = 0
    for run in runs:
        yield at, run
        at += len(run)


def _overlaps(held: Runs, wanted: Runs) -> Iterator[tuple[slice, slice]]:
    for (at, ours), (to, theirs) in product(_at(held), _at(wanted)):
        start = max(ours.start, theirs.start)
        size = min(ours.stop, theirs.stop) - start
        if size > 0:
            in_source, in_target = at + start - ours.start, to + start - theirs.start
            yield slice(in_source, in_source + size), slice(in_target, in_target + size)
