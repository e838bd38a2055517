"""Later releases must continue from the rescue checkpoints that earlier ones wrote."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from mindspeed_ext.checkpoints import tracker
from tests.high_availability.deaths import Death, protected, restart, until_death
from tests.ranks import RankError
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


def unpack(version, save):
    with tarfile.open(HERE / f"rescue_v{version}.tar.xz") as archive:
        archive.extractall(save, filter="data")
    return save


@pytest.mark.lane
def test_format_1_is_read(tmp_path, corpus):
    unpack(1, tmp_path / "save")
    ranks, first = restart(tmp_path, corpus, protected(tmp_path / "save", TINY), 2)
    assert first is None  # it holds the last iteration
    expected = json.loads((HERE / "rescue_v1.json").read_text())
    assert [sums(rank) for rank in ranks] == [pytest.approx(each) for each in expected]
    assert tracker.read(tmp_path / "save") == 2


def test_format_2_is_read_without_the_flag_too(tmp_path, corpus):
    flags = f"{TINY} --load {unpack(2, tmp_path / 'save')}"
    ranks, first = restart(tmp_path, corpus, flags, 1)
    assert first is None
    expected = json.loads((HERE / "rescue_v2.json").read_text())
    assert sums(ranks[0])["weights"] == pytest.approx(expected["weights"])
    for change, message in [
        ("--num-attention-heads 4", "num_attention_heads was 2 and is 4"),
        ("--no-load-optim", "Only a full resume reads"),
    ]:
        with pytest.raises(RankError, match=f"ConfigError: .*{message}"):
            restart(tmp_path, corpus, f"{flags} {change}", 1)


@pytest.mark.slow
def test_weights_that_are_not_finite_do_not_become_current(tmp_path, corpus):
    (path,) = unpack(2, save := tmp_path / "save").rglob("pp0-*.pt")
    content = torch.load(path)
    next(iter(content["pieces"].values()))["elements"]["param"][0] = torch.nan
    torch.save(content, path)
    ranks, first = restart(tmp_path, corpus, protected(save, TINY), 2)
    assert "is not finite" in ranks[0].log
    assert first == 1


def test_a_death_in_the_last_save_is_rescued(tmp_path, corpus):
    flags = protected(tmp_path / "save", TINY)
    words = until_death(tmp_path / "a", corpus, flags, 2, Death(0, 2, "save"))
    assert "iteration 2 is in" in words[1]
    assert tracker.read(tmp_path / "save") is None
