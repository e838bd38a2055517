"""Cut an order into microbatches, and take one replica's part of each."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy

from mindspeed_ext.data.order import Indices, Order
from mindspeed_ext.data.seeding import Runs, derive_seed
from mindspeed_ext.errors import ConfigError

#: Takes a replica's batches out of the indices of a global batch.
Cutter = Callable[[list[int]], list[list[int]]]
_BLOCK = 1024  # indices that are looked up in one NumPy call


def require_count(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ConfigError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Share:
    """Replica `rank` of `replicas` takes `batch_size` consecutive samples of each microbatch."""

    rank: int
    replicas: int
    batch_size: int
    #: Whether other ranks cut the same microbatches differently, as sub-models do.
    recut: bool = False

    @property
    def microbatch(self) -> int:
        return self.replicas * self.batch_size


@dataclass
class BatchSampler:
    """A batch sampler that starts at `position`, the samples of `epoch` that the job has read."""

    order: Order
    share: Share
    seed: int
    drop_last: bool
    epoch: int = 0
    position: int = 0
    #: Run on into the following epochs, with no short batch between them.
    endless: bool = False
    #: When endless: the samples of a global batch, and how it is cut, if not evenly.
    cutting: tuple[int, Cutter] | None = None
    #: Whether an iterator has begun `epoch` and not reached its end.
    begun: bool = False

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. A loaded position within that epoch is kept."""
        if epoch != self.epoch or self.begun:
            self.place(require_count("epoch", epoch), 0)

    def place(self, epoch: int, position: int) -> None:
        self.epoch, self.position, self.begun = epoch, position, False

    def __len__(self) -> int:
        whole, rest = divmod(self.order.size, self.share.microbatch)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Runs]:
        start = self.epoch * self.order.size + self.position
        if self.cutting:
            return self._cut(start, *self.cutting)
        return self._whole(start, None) if self.endless else self._epoch(self.epoch, self.position)

    def _epoch(self, epoch: int, position: int) -> Iterator[Runs]:
        size, share = self.order.size, self.share
        whole, rest = divmod(size - position, share.microbatch)
        yield from self._whole(epoch * size + position, whole)
        if rest and not self.drop_last:
            count = share.batch_size if share.recut else -(-rest // share.replicas)
            first = size - rest + share.rank * count
            indices = self.order.at(epoch, numpy.arange(first, first + count) % size)
            yield self._runs(epoch * size + first, indices.tolist())

    def _whole(self, start: int, count: int | None) -> Iterator[Runs]:
        """`count` whole microbatches, or no end of them, from sample `start` of the run."""
        share = self.share
        block = max(min(_BLOCK // share.batch_size, self.order.size // share.microbatch), 1)
        for done in itertools.count(0, block) if count is None else range(0, count, block):
            numbers = done + numpy.arange(block if count is None else min(block, count - done))
            firsts = start + numbers * share.microbatch + share.rank * share.batch_size
            indices = self._look_up(firsts[:, None] + numpy.arange(share.batch_size))
            yield from map(self._runs, firsts.tolist(), indices.tolist())

    def _cut(self, start: int, length: int, cut: Cutter) -> Iterator[Runs]:
        for first in itertools.count(start, length):
            indices = self._look_up(numpy.arange(first, first + length)).tolist()
            places = {index: first + n for n, index in enumerate(indices)}
            for batch in cut(indices):
                yield [run for index in batch for run in self._runs(places[index], [index])]

    def _look_up(self, places: Indices) -> Indices:
        epochs, indices = numpy.divmod(places, self.order.size)
        for epoch in range(epochs.min(), epochs.max() + 1):
            if (chosen := epochs == epoch).any():
                indices[chosen] = self.order.at(epoch, indices[chosen])
        return indices

    def _runs(self, first: int, indices: list[int]) -> Runs:
        if self.share.recut:  # a sample must come out the same in whichever batch it is
            return [(derive_seed(self.seed, first + n, 0), [i]) for n, i in enumerate(indices)]
        return [(derive_seed(self.seed, first, 0), indices)]

    # torchdata replays a sampler that has no state of its own. This one is placed by the loader.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore."""
