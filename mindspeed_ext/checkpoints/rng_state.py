"""A rank's RNG states as one run of bytes, whose length is the same on its replicas."""

import math
import random
from typing import Any

import numpy
import torch

#: The name and length of each state, in order.
Sizes = dict[str, int]
_TRACKED = "tracker."


def pack(rng_states: dict[str, Any]) -> tuple[Sizes, torch.Tensor]:
    """`rng_states` has the keys that they have in Megatron's checkpoints."""
    _, words, spare = rng_states["random_rng_state"]
    _, keys, *rest = rng_states["np_rng_state"]
    python = numpy.array([*words, math.nan if spare is None else spare])
    parts = {
        "python": torch.from_numpy(python).view(torch.uint8),
        "numpy": torch.from_numpy(numpy.append(keys, rest)).view(torch.uint8),
        "cpu": rng_states["torch_rng_state"],
        "device": rng_states["cuda_rng_state"],
        **{_TRACKED + name: state for name, state in rng_states["rng_tracker_states"].items()},
    }
    return {name: len(part) for name, part in parts.items()}, torch.cat(list(parts.values()))


def restore(sizes: Sizes, packed: torch.Tensor) -> dict[str, torch.Tensor]:
    """Set the global RNG states, and return the states of those that Megatron tracks."""
    runs = zip(sizes, packed.split(list(sizes.values())), strict=True)
    parts = {name: run.clone() for name, run in runs}
    *words, spare = parts.pop("python").view(torch.float64).tolist()
    random.setstate((3, tuple(map(int, words)), None if math.isnan(spare) else spare))
    *keys, position, has_spare, spare = parts.pop("numpy").view(torch.float64).tolist()
    key = numpy.array(keys, dtype=numpy.uint32)
    numpy.random.set_state(("MT19937", key, int(position), int(has_spare), spare))
    torch.set_rng_state(parts.pop("cpu"))
    torch.cuda.set_rng_state(parts.pop("device"))
    return {name.removeprefix(_TRACKED): state for name, state in parts.items()}
