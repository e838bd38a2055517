"""Saving, resuming and restarting on emulated NPUs."""

from dataclasses import replace

import pytest

from mindspeed_ext.parity import compare
from mindspeed_ext.patches import release
from tests import ranks
from tests.checkpoints import core
from tests.checkpoints.loop import assert_identical, pretrain
from tests.checkpoints.test_core import MOE, SHARDED
from tests.high_availability import test_survival
from tests.high_availability.deaths import Death
from tests.npu_emulator import demo, testing
from tests.patches.sharded_optimizer.runs import OFFLOAD
from tests.training.conftest import corpus
from tests.training.launch import LLAMA, needs_script

__all__ = ["corpus"]

SMALL = f"{LLAMA} --num-layers 1 --train-iters 3 --global-batch-size 4 --bf16"
has_own_async_save = pytest.mark.skipif(
    release.at_least("0.19"), reason="it needs NVIDIA's library"
)


def _step(job, folder, number):
    trainer = core.load(job, folder / str(number)) if number else core.start(job)
    step = trainer.step(number)
    core.save(trainer, folder / str(number + 1))
    return step


def _steps(job, folder, numbers):
    return [_step(job, folder, number) for number in numbers]


@pytest.mark.lane
@pytest.mark.parametrize("optimizer", [{}, OFFLOAD], ids=["on the device", "offloaded"])
def test_a_run_that_resumes_on_npus_and_then_on_a_cpu_follows_one_process(tmp_path, optimizer):
    job = replace(MOE, ddp=SHARDED, optimizer=optimizer, steps=3)
    split = replace(job, world_size=2, layout={"expert_model_parallel_size": 2})
    on_npus = testing.run_ranks(_steps, 2, split, tmp_path, [0, 1])
    on_cpu = ranks.run_ranks(_steps, 1, job, tmp_path, [2])
    (oracle,) = ranks.run_ranks(ranks._train, 1, job.oracle())
    assert compare(oracle[:2], on_npus).failures() == []
    assert compare(oracle[2:], on_cpu).failures() == []


@needs_script
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", marks=pytest.mark.lane),
        pytest.param("--async-save", marks=(pytest.mark.lane, has_own_async_save)),
        pytest.param("--ckpt-format torch", marks=pytest.mark.slow),
    ],
)
@testing.with_npu_ranks
def test_the_training_loop_continues_bit_for_bit(tmp_path, corpus, flags):
    flags = f"{SMALL} --use-distributed-optimizer --save-interval 2 {flags}"
    whole = pretrain(tmp_path, corpus, f"{flags} --save {tmp_path}", 2)
    rest = pretrain(tmp_path, corpus, f"{flags} --load {tmp_path} --ckpt-step 2", 2)
    assert list(rest[0].losses) == [3]
    assert_identical(rest, whole)


@needs_script
@pytest.mark.lane
@testing.with_npu_ranks
def test_high_availability_loses_no_step(tmp_path, corpus):
    """HCCL tells no rank of a peer's death, so the survivor waits until the launcher's signal."""
    deaths = [Death(1, 3, "forward", "hang")]
    words, first = test_survival.survive(tmp_path, corpus, SMALL, 2, deaths)
    assert "iteration 2 is in" in words[0][0]
    assert first == 3


@pytest.mark.slow
@pytest.mark.skipif(not release.at_least("0.19"), reason="the demo's script needs 0.19")
@testing.needs_wheel
def test_the_demo_learns_resumes_and_opens_on_a_cpu(tmp_path):
    before, after, on_cpu = demo.run(tmp_path, steps=2)
    assert len(before) == len(after) == 2
    assert before[0] > after[0] > on_cpu[0]
