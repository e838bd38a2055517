"""Training on a GPU, over NCCL, against one process on the CPU."""

from dataclasses import replace

import pytest

from mindspeed_ext.demo import corpus
from mindspeed_ext.parity import compare
from mindspeed_ext.parity.job import MultimodalJob
from tests.cuda import gpu
from tests.dist_train import configs
from tests.npu_emulator import test_features as features
from tests.npu_emulator.test_features import BF16, BRIEF, MOE, MOE_BF16, case, cp, job, layout
from tests.training import launch

pytestmark = gpu.needs_gpu
lane = pytest.mark.lane

#: Only half precision reaches FlashAttention and the grouped product.
CASES = [
    case("moe", lane, job(layout(), MOE, 1)),
    case("moe-bf16", lane, job(layout(), MOE_BF16 | {"qk_layernorm": True}, 1)),
    case("packed-bf16", lane, replace(cp.job(1, 1, "", model=BF16, **cp.PACKED), steps=1)),
    case("ring-packed-bf16", lane, cp.job(2, 2, cp.CP, model=BF16, **cp.PACKED)),
    case("ring-long-bf16", lane, cp.job(2, 2, cp.CP, model=BF16, seq_length=2048, steps=1)),
]


def _train(job, compile_everything=False):
    from mindspeed_ext.ops.cuda import compiled

    if compile_everything:
        compiled.MIN_ELEMENTS = 1
    return features._train(job)


def failures(folder, job, compile_everything=False):
    oracle = gpu.start_on_cpu(folder, _train, job.oracle())
    steps = gpu.run_ranks(_train, job.world_size, job, compile_everything)
    return features.beyond_rounding(job, compare(oracle.result(), steps))


@pytest.mark.parametrize("job", CASES + features.CASES)
def test_matches_the_cpu(tmp_path, job):
    assert failures(tmp_path, job) == []


@lane
def test_compiled_operators_match_the_cpu_under_tensor_parallelism(tmp_path):
    assert failures(tmp_path, job(layout(tp=2, sp=True)), compile_everything=True) == []


def test_dist_train_matches_the_cpu(tmp_path):
    fields = BRIEF | {"seq_length": 8, "model": {"num_layers": 2}}
    config = configs.write(tmp_path, "vit:1 gpt:1")
    assert failures(tmp_path, MultimodalJob.for_config(config, **fields)) == []


def _losses(folder, flags):
    """One rank of Megatron's own loop."""
    folder.mkdir()
    corpus.write_indexed(corpus.read(None)[:100_000], folder / "text")
    launch.run_script(folder, launch.arguments(folder / "text", flags))
    return launch.losses((folder / "rank0.log").read_text())


@lane
@launch.needs_script
def test_a_checkpoint_resumes_on_the_gpu_and_on_the_cpu(tmp_path):
    flags = (
        f"{launch.LLAMA} --num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall"
        " --bf16 --use-distributed-optimizer --attention-dropout 0 --hidden-dropout 0"
    )
    saved = tmp_path / "saved"
    saving = f"{flags} --save {saved} --save-interval 3"
    (whole,) = gpu.run_ranks(_losses, 1, tmp_path / "whole", saving)
    assert whole[-1] < whole[0] - 0.5
    loading = f"{flags} --load {saved} --ckpt-step 3"
    on_cpu = gpu.start_on_cpu(tmp_path, _losses, tmp_path / "cpu", loading)
    (on_gpu,) = gpu.run_ranks(_losses, 1, tmp_path / "gpu", loading)
    # After a resume, some releases log the mean of the first two steps in the second's place.
    assert on_gpu[::2] == pytest.approx(whole[3::2], rel=1e-4)
    assert on_cpu.result()[::2] == pytest.approx(whole[3::2], rel=1e-2)
