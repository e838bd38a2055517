"""Ranks die in Megatron's own training loop, and the job ends as if none had."""

import os
import random
from pathlib import Path

import numpy
import pytest
import torch

from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.patches import release
from tests.checkpoints.loop import (
    DEFAULTS,
    NO_DROPOUT,
    assert_close,
    assert_identical,
    pretrain,
    wrap,
)
from tests.high_availability.deaths import Death, protected, restart, until_death
from tests.ranks import RankError
from tests.training.launch import LLAMA, arguments, needs_script, under_torchrun

pytestmark = needs_script
SHARDED = "--use-distributed-optimizer"
REPLICATED = f"{SHARDED} --num-distributed-optimizer-instances 2"
SMALL = "--num-layers 2 --lr-decay-style cosine --lr-warmup-iters 2"


def draw_unlike_other_ranks():
    """Megatron seeds DP ranks alike. Part them, and let Python and NumPy steer torch's stream."""

    def forward(original, *args, **kwargs):
        for _ in range(torch.distributed.get_rank() + 1):
            torch.rand(1 + int(abs(random.gauss(0, 9) + numpy.random.normal(0, 9))))
        return original(*args, **kwargs)

    wrap("megatron.core.models.gpt.gpt_model.GPTModel.forward", forward)


def survive(tmp_path, corpus, flags, world_size, deaths, setup=None):
    """Compare a job that suffers `deaths` with one that has the same groups, and no guard."""
    unguarded = flags.replace(SHARDED, REPLICATED)
    whole = pretrain(tmp_path / "whole", corpus, unguarded, world_size, setup)
    flags = protected(tmp_path / "save", flags)
    words = [
        until_death(tmp_path / f"launch{number}", corpus, flags, world_size, death, setup)
        for number, death in enumerate(deaths)
    ]
    ranks, first = restart(tmp_path / "last", corpus, flags, world_size, setup)
    assert_identical(ranks, whole)
    assert not list((tmp_path / "save" / "rescue").iterdir())
    return words, first


@pytest.mark.lane
def test_a_kill_and_then_a_silent_hang_lose_no_step(tmp_path, corpus):
    # The loss scale overflows in the first steps, and grows in the last.
    flags = f"{SMALL} {SHARDED} --fp16 --initial-loss-scale 524288 --loss-scale-window 2"
    flags += " --overlap-grad-reduce --overlap-param-gather"
    deaths = Death(0, 4), Death(3, 6, "after-reduction", "hang")
    words, first = survive(tmp_path, corpus, flags, 4, deaths, draw_unlike_other_ranks)
    assert all("iteration 3 is in" in said for said in words[0].values())
    assert all("iteration 5 is in" in said for said in words[1].values())
    assert any(said.startswith("SIGTERM") for said in words[1].values())
    assert first == 6
    assert tracker.folder(tmp_path / "save", 3).is_dir()  # made an ordinary checkpoint


@pytest.mark.slow
@pytest.mark.long
def test_tp_pp_and_ep_survive_a_fault_that_no_signal_announces(tmp_path, corpus):
    flags = f"{LLAMA} {SMALL} --bf16 --tensor-model-parallel-size 2 --sequence-parallel"
    flags += " --pipeline-model-parallel-size 2 --num-experts 4 --expert-model-parallel-size 2"
    flags += " --expert-tensor-parallel-size 1 --moe-token-dispatcher-type alltoall"
    flags += " --moe-router-enable-expert-bias --moe-router-score-function sigmoid --train-iters 4"
    flags += (
        " --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 --eval-iters 1 --eval-interval 2"
    )
    flags += f" {SHARDED}" if release.at_least("0.13") else ""
    deaths = [Death(5, 3, "after-reduction", "raise")]
    words, first = survive(tmp_path, corpus, flags, 8, deaths, draw_unlike_other_ranks)
    assert any(said.startswith("another rank's rescue") for said in words[0].values())
    assert first == 3


def keep_loaded_weights():
    from mindspeed_ext.parity import model

    model.set_initial_weights = lambda chunks: None


@pytest.mark.slow
@pytest.mark.long
def test_finetuning_under_2d_tp_survives_a_second_death_during_the_restart(tmp_path, corpus):
    job = f"{LLAMA} {SMALL} --num-layers 1 --train-iters 3"
    pretrain(tmp_path / "base", corpus, f"{job} --save . --save-interval 100")
    job += f" --pretrained-checkpoint {tmp_path / 'base'} --tensor-model-parallel-size 2 --tp-2d"
    job += " --tp-y 2"
    whole = pretrain(tmp_path / "whole", corpus, f"{job} {REPLICATED}", 4, keep_loaded_weights)
    assert "successfully loaded checkpoint" in whole[0].log
    flags = protected(tmp_path / "save", f"{job} {SHARDED}")
    until_death(tmp_path / "a", corpus, flags, 4, Death(1, 3), keep_loaded_weights)
    with pytest.raises(RankError):
        restart(tmp_path / "b", corpus, flags, 4, Death(2, None, "save").plant)
    assert "Continuing from the rescue" in (tmp_path / "b" / "rank0.log").read_text()
    assert tracker.read(tmp_path / "save") is None
    ranks, first = restart(tmp_path / "c", corpus, flags, 4)
    assert first == 3
    assert_identical(ranks, whole)


def freeze_the_embedding():
    def build(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.embedding.requires_grad_(False)

    wrap("megatron.core.models.gpt.gpt_model.GPTModel.__init__", build)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{SHARDED} --bf16 --optimizer-cpu-offload --optimizer-offload-fraction 0.5",
        "--optimizer sgd --bf16 --context-parallel-size 2",
    ],
    ids=["offload", "sgd-cp"],
)
@pytest.mark.long
def test_other_optimizers_and_frozen_weights_survive(flags, tmp_path, corpus):
    flags = f"{LLAMA} {SMALL} --train-iters 4 {flags}"
    assert survive(tmp_path, corpus, flags, 2, [Death(1, 3)], freeze_the_embedding)[1] == 3


def test_a_death_in_mid_update_or_a_late_save_falls_back(tmp_path, corpus):
    whole = pretrain(tmp_path / "whole", corpus, SMALL, 2)
    flags = protected(save := tmp_path / "save", f"{SMALL} --save-interval 2")
    words = until_death(tmp_path / "a", corpus, flags, 2, Death(1, 4, "update"))
    assert "mid-update" in words[0]
    until_death(tmp_path / "b", corpus, flags, 2, Death(0, 4))
    (late,) = save.glob("rescue/*/iter_0000003/pp0-*")
    (save / tracker.NAME).write_text("1")  # as a rollback, or a launch without the flag, moves it
    with pytest.raises(RankError, match="follows iteration 2, and the last checkpoint is now 1"):
        restart(tmp_path / "stale", corpus, flags, 2)
    (save / tracker.NAME).write_text("2")
    late.rename(f"{late}.draft0")  # as SIGKILL leaves it
    ranks, first = restart(tmp_path / "c", corpus, flags, 2)
    assert f"{late.name} is missing" in ranks[0].log
    assert first == 3
    assert_identical(ranks, whole)


@pytest.mark.slow
def test_a_restart_may_have_fewer_ranks_but_not_another_model(tmp_path, corpus):
    job = f"{SMALL} {NO_DROPOUT} {SHARDED} --clip-grad 0.05"
    alone = pretrain(tmp_path / "alone", corpus, job)
    flags = protected(tmp_path / "save", job)
    until_death(tmp_path / "a", corpus, flags, 4, Death(2, 4))
    with pytest.raises(RankError, match=r"cannot continue .* has the shape"):
        restart(tmp_path / "b", corpus, f"{flags} --ffn-hidden-size 32", 2)
    ranks, first = restart(tmp_path / "c", corpus, flags, 2)
    assert first == 4
    assert "reseeded" in ranks[0].log
    assert_close(ranks, alone)


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_reaches_the_same_weights(
    tmp_path, corpus, monkeypatch
):
    job = f"{SMALL} {SHARDED} --bf16 --num-workers 1"
    whole = pretrain(tmp_path / "whole", corpus, f"{job} {REPLICATED}", 2)
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    argv = arguments(corpus, f"{DEFAULTS} {protected(tmp_path / 'save', job)}")
    script = Path(__file__).with_name("under_torchrun.py")
    result = under_torchrun(tmp_path, 2, "--max-restarts=1", script, tmp_path, *argv)
    assert result.returncode == 0, result.stdout[-5000:]
    ranks = [torch.load(tmp_path / f"outcome{rank}.pt", weights_only=False) for rank in range(2)]
    assert list(ranks[0].losses) == [4, 5, 6]
    assert_identical(ranks, whole)
