"""The file that we add to checkpoints. Each format keeps its fixture, which is never rewritten."""

import os
import random
from pathlib import Path

import numpy
import pytest
import torch

from mindspeed_ext.checkpoints import replica_rng, rng_state
from mindspeed_ext.errors import ConfigError
from tests.ranks import run_ranks

#: Written with Python's stream seeded 1, NumPy's 2, torch's 3 and Megatron's tracked one 4.
FIXTURE = Path(__file__).with_name("fixtures") / "streams_format_1.pt"


def _draws():
    tracked = rng_state.restore(**replica_rng.read(FIXTURE))["model-parallel-rng"]
    generators = torch.default_generator, torch.Generator().set_state(tracked)
    return random.random(), numpy.random.rand(), *(torch.rand(1, generator=g) for g in generators)


@pytest.mark.lane
def test_format_1_still_opens():
    seeded = (torch.rand(1, generator=torch.Generator().manual_seed(seed)) for seed in (3, 4))
    expected = random.Random(1).random(), numpy.random.RandomState(2).rand(), *seeded
    assert run_ranks(_draws, 1) == [expected]


def test_a_newer_format_a_cut_file_and_code_are_refused(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    torch.save({"format": 2}, tmp_path / "newer")
    torch.save({"format": 1, "packed": Call()}, tmp_path / "code")
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:-1])
    for name, message in {"newer": "has format 2", "code": "is trunc", "cut": "is trunc"}.items():
        with pytest.raises(ConfigError, match=f"{tmp_path / name} {message}"):
            replica_rng.read(tmp_path / name)
    assert not (tmp_path / "called").exists()
