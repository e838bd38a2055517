"""Make a dataset's random draws depend on the position in the run, and on nothing else."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
import wrapt
from numpy.random.mtrand import get_bit_generator, set_bit_generator

#: A batch as the sampler hands it over: runs of indices, each with the seed to read it under.
Runs = list[tuple[int, list[int]]]


def derive_seed(*numbers: int) -> int:
    """A 64-bit seed that is unrelated to that of any other `numbers`."""
    digest = hashlib.blake2b(struct.pack(f"<{len(numbers)}Q", *numbers), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch's CPU generator. Accelerators keep their dropout RNG."""
    random.seed(seed)
    numpy.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


class ScratchRng:
    """Forks the global generators more cheaply than `utils.rng` could: this runs for each batch."""

    def __init__(self) -> None:
        self._bits = numpy.random.MT19937(0)

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        python, cpu = random.getstate(), torch.default_generator.get_state()
        bits = get_bit_generator()  # swapping it is cheaper than copying its state
        set_bit_generator(self._bits)
        try:
            yield
        finally:
            random.setstate(python)
            torch.default_generator.set_state(cpu)
            set_bit_generator(bits)


class SeededDataset(wrapt.ObjectProxy):
    """The user's dataset in every respect, except that it reads a batch from `Runs`."""

    def __getitems__(self, runs: Runs) -> Any:
        dataset = self.__wrapped__
        read_many = getattr(dataset, "__getitems__", None)
        parts = []
        for seed, indices in runs:
            seed_globals(seed)
            parts.append(read_many(indices) if read_many else [dataset[i] for i in indices])
        return parts[0] if len(parts) == 1 else [sample for part in parts for sample in part]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.__wrapped__,)
