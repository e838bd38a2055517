"""The order of an epoch's samples. It is one order for the whole job, whatever the DP size."""

import inspect
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
from numpy.typing import NDArray

from mindspeed_ext.data.seeding import ScratchRng, derive_seed, seed_globals
from mindspeed_ext.errors import ConfigError

Indices = NDArray[numpy.int64]
_ROUNDS = 6
_MULTIPLIERS = numpy.uint64(0xBF58476D1CE4E5B9), numpy.uint64(0x94D049BB133111EB)


class Order(Protocol):
    #: Tells orders apart in a saved state.
    name: str
    #: How many samples an epoch has.
    size: int

    def at(self, epoch: int, positions: Indices) -> Indices:
        """The dataset's indices at these positions of an epoch."""


@dataclass
class Sequential:
    size: int
    name = "sequential"

    def at(self, epoch: int, positions: Indices) -> Indices:
        return positions


@dataclass
class Shuffled:
    """A Feistel permutation: any position can be looked up, so no rank holds the whole order."""

    size: int
    seed: int
    name = "shuffled"

    def at(self, epoch: int, positions: Indices) -> Indices:
        keys = [numpy.uint64(derive_seed(self.seed, epoch, turn, 0)) for turn in range(_ROUNDS)]
        indices = self._permute_square(positions, keys)
        # The square is a little larger than the dataset. Walking on ends inside it, one to one.
        while (outside := numpy.flatnonzero(indices >= self.size)).size:
            indices[outside] = self._permute_square(indices[outside], keys)
        return indices

    def _permute_square(self, values: Indices, keys: list[numpy.uint64]) -> Indices:
        side = numpy.uint64(max(math.isqrt(self.size - 1) + 1, 4))
        left, right = numpy.divmod(values.astype(numpy.uint64), side)
        for key in keys:
            noise = (right + key) * _MULTIPLIERS[0]
            noise = (noise ^ (noise >> 31)) * _MULTIPLIERS[1]
            left, right = right, (left + (noise >> 16)) % side
        return (left * side + right).astype(numpy.int64)


class Sampled:
    """The order of a user's sampler class, which is told that it serves the only replica."""

    def __init__(self, sampler_cls: Any, dataset: Any, shuffle: bool, seed: int) -> None:
        offered = {"num_replicas": 1, "rank": 0, "shuffle": shuffle, "seed": seed}
        named = inspect.signature(sampler_cls).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
        self._options = {k: v for k, v in offered.items() if takes_any or k in named}
        self._cls, self._dataset, self._seed = sampler_cls, dataset, seed
        self._epoch, self._indices = 0, self._draw(0)
        self.size = len(self._indices)
        self.name = f"{getattr(sampler_cls, 'func', sampler_cls).__name__}(shuffle={shuffle})"

    def at(self, epoch: int, positions: Indices) -> Indices:
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, self._draw(epoch)
        if len(self._indices) != self.size:
            raise ConfigError(
                f"distributed_sampler_cls gave {self.size} indices in epoch 0 and "
                f"{len(self._indices)} in epoch {epoch}; every epoch needs the same number."
            )
        return self._indices[positions]

    def _draw(self, epoch: int) -> Indices:
        with ScratchRng().fork_rng():
            seed_globals(derive_seed(self._seed, epoch))  # for samplers that take no seed
            sampler = self._cls(self._dataset, **self._options)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            indices = numpy.array(list(sampler))
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise ConfigError("distributed_sampler_cls must yield single whole-number indices.")
        return indices.astype(numpy.int64)
