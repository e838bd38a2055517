"""Megatron's own training loop, on real text."""

import gzip
import json
import math

import pytest
import torch

from mindspeed_ext.patches import release
from tests.ranks import RankError, run_ranks
from tests.training.launch import (
    LLAMA,
    SCRIPT,
    arguments,
    losses,
    needs_script,
    run_script,
    train,
    under_torchrun,
)

pytestmark = [needs_script, pytest.mark.lane]
slow = pytest.mark.slow

MOE = f"{LLAMA} --num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.01"
EP2 = f"{MOE} --expert-model-parallel-size 2"
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
PP2 = "--pipeline-model-parallel-size 2"
NO_DROPOUT = "--attention-dropout 0 --hidden-dropout 0"
SHARDED = "--use-distributed-optimizer"

JOBS = {
    "gpt2-defaults": (1, "--num-workers 1 --log-params-norm --log-num-zeros-in-grad"),
    "tp2-sp-bf16": (2, f"{LLAMA} {TP2} --bf16 --recompute-activations --use-flash-attn"),
    "vpp-fp16": (
        2,
        f"{PP2} --num-layers-per-virtual-pipeline-stage 1 --fp16 --initial-loss-scale 1024",
    ),
    "vpp-sharded": (2, f"{LLAMA} {PP2} --num-layers-per-virtual-pipeline-stage 1 {SHARDED} --bf16"),
    "sharded-overlap": (
        2,
        f"{LLAMA} --bf16 {SHARDED} --overlap-grad-reduce --overlap-param-gather",
    ),
    "ep2-nvidia-fusions": (
        2,
        f"{EP2} --moe-token-dispatcher-type alltoall --bf16 --moe-grouped-gemm"
        " --moe-permute-fusion --cross-entropy-loss-fusion"
        " --no-create-attention-mask-in-dataloader",
    ),
    "ep2-allgather-level0": (
        2,
        f"{EP2} --moe-token-dispatcher-type allgather --optimization-level 0",
    ),
    "multi-token": (1, f"{LLAMA} --mtp-num-layers 1"),
    "document-masks-recomputed": (
        1,
        f"{LLAMA} --reset-attention-mask --reset-position-ids --eod-mask-loss"
        " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ),
}


def assert_learns(log):
    found = losses(log)
    assert len(found) == 6, log[-3000:]
    assert all(map(math.isfinite, found))
    assert found[-1] < found[0] - 0.5


@pytest.mark.parametrize("name", JOBS)
def test_job_learns(name, tmp_path, corpus):
    world_size, flags = JOBS[name]
    assert_learns(train(tmp_path, corpus, flags, world_size))


@slow
def test_all_layouts_together_learn(tmp_path, corpus):
    flags = f"{EP2} {TP2} {PP2} --expert-tensor-parallel-size 1 {SHARDED} --bf16"
    assert_learns(train(tmp_path, corpus, f"{flags} --moe-token-dispatcher-type alltoall", 8))


def test_the_fused_path_follows_the_stock_loss_curve(tmp_path, corpus):
    flags = f"{MOE} {NO_DROPOUT} --adam-eps 1e-4 --lr 1e-3"
    fused = losses(train(tmp_path / "fused", corpus, flags))
    stock = losses(train(tmp_path / "stock", corpus, f"{flags} --optimization-level 0"))
    assert len(fused) == 6
    assert fused == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(f"{EP2} {SHARDED} --bf16", marks=pytest.mark.smoke),
        pytest.param(f"{LLAMA} {TP2}", marks=pytest.mark.smoke),
        f"{LLAMA} {SHARDED} --ckpt-format torch",
        "--optimizer sgd",
    ],
    ids=["sharded-experts", "tp2", "torch-format", "sgd"],
)
def test_a_resumed_run_continues_the_same_curve(flags, tmp_path, corpus):
    whole = losses(train(tmp_path / "whole", corpus, flags, 2))
    flags += f" --save {tmp_path} --load {tmp_path} --save-interval 3 --exit-interval 3"
    first, second = (losses(train(tmp_path / half, corpus, flags, 2)) for half in "ab")
    assert first == whole[:3]
    # After a resume, some releases log the mean of the first two steps in the second's place.
    assert (second[0], second[2]) == (whole[3], whole[5])


@pytest.mark.skipif(not release.at_least("0.16"), reason="the flag is newer")
def test_qk_l2_norm_reaches_a_dense_model(tmp_path, corpus):
    plain = losses(train(tmp_path / "plain", corpus, "--train-iters 2"))
    normed = losses(train(tmp_path / "normed", corpus, "--train-iters 2 --qk-l2-norm"))
    assert len(plain) == len(normed) == 2
    assert plain != normed


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, corpus):
    flags = f"--ckpt-format torch --load {tmp_path} --train-iters 1 --no-load-optim --no-load-rng"
    train(tmp_path / "a", corpus, f"{flags} --save {tmp_path} --save-interval 1")
    with pytest.raises(RankError, match=r"[kq]_layernorm"):
        train(tmp_path / "b", corpus, f"{flags} --qk-layernorm")


def rng_after_training(folder, argv):
    run_script(folder, argv)
    return torch.get_rng_state()


def test_tensor_parallel_ranks_keep_one_dropout_rng_state(tmp_path, corpus):
    argv = arguments(corpus, "--tensor-model-parallel-size 2 --dataloader-type cyclic")
    assert torch.equal(*run_ranks(rng_after_training, 2, tmp_path, argv))


def test_profile_writes_a_trace(tmp_path, corpus):
    train(tmp_path, corpus, "--profile --profile-step-start 2 --profile-step-end 3")
    (trace,) = (tmp_path / "profile").rglob("*.json*")
    text = gzip.decompress(trace.read_bytes()) if trace.suffix == ".gz" else trace.read_bytes()
    assert any(event.get("name") == "aten::mm" for event in json.loads(text)["traceEvents"])


def test_torchrun_runs_the_script_through_our_module(tmp_path, corpus):
    command = ["-m", "mindspeed_ext.run", SCRIPT, *arguments(corpus, EP2)]
    result = under_torchrun(tmp_path, 2, *command)
    assert result.returncode == 0, result.stdout[-3000:]
    assert_learns(result.stdout)
