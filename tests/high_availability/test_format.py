"""Later releases must continue from the rescue checkpoints that earlier ones wrote."""

import json
import tarfile
from pathlib import Path

import pytest

from mindspeed_ext.checkpoints import tracker
from tests.high_availability.deaths import Death, protected, restart, until_death
from tests.training.launch import needs_script

pytestmark = needs_script
HERE = Path(__file__).parent
TINY = """
    --num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 2 --vocab-size 257
    --make-vocab-size-divisible-by 8 --train-iters 2 --use-distributed-optimizer
"""


def sums(rank):
    state = {name: [each[name] for each in rank.optimizer] for name in rank.optimizer[0]}
    state |= {"weights": [piece.data for piece in rank.weights], "rng": rank.rng.values()}
    return {name: sum(t.double().abs().sum().item() for t in ts) for name, ts in state.items()}


@pytest.mark.lane
def test_format_1_is_read(tmp_path, corpus):
    with tarfile.open(HERE / "rescue_v1.tar.xz") as archive:
        archive.extractall(tmp_path / "save", filter="data")
    ranks, first = restart(tmp_path, corpus, protected(tmp_path / "save", TINY), 2)
    assert first is None  # it holds the last iteration
    expected = json.loads((HERE / "rescue_v1.json").read_text())
    assert [sums(rank) for rank in ranks] == [pytest.approx(each) for each in expected]
    assert tracker.read(tmp_path / "save") == 2


def test_a_death_in_the_last_save_is_rescued(tmp_path, corpus):
    flags = protected(tmp_path / "save", TINY)
    words = until_death(tmp_path / "a", corpus, flags, 2, Death(0, 2, "save"))
    assert "iteration 2 is in" in words[1]
    assert tracker.read(tmp_path / "save") is None
