"""Offloading and `--zero-stage` in Megatron's own training loop, with their checkpoints."""

import re

import pytest
import torch

from mindspeed_ext.patches import release
from tests.ranks import RankError, run_ranks
from tests.training.launch import LLAMA, losses, needs_script, train

pytestmark = needs_script
slow = pytest.mark.slow
needs_fsdp = pytest.mark.skipif(not release.at_least("0.16"), reason="needs Megatron-FSDP")
needs_tp = pytest.mark.skipif(not release.at_least("0.19"), reason="stage 2 refuses TP and DP 1")
needs_ep = pytest.mark.skipif(not release.at_least("0.21"), reason="stage 2 refuses EP")

SMALL = "--num-layers 2 --vocab-size 500 --eval-iters 0 --save-interval 3"
EXACT = f"{SMALL} --attention-dropout 0 --hidden-dropout 0 --adam-eps 1e-4"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
OFFLOAD = "--use-distributed-optimizer --optimizer-cpu-offload"
FP16 = "--fp16 --initial-loss-scale 1048576 --hysteresis 1 --loss-scale-window 2 --train-iters 9"
MOE = f"{LLAMA} --num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall"
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
EP2 = "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1"


def read_tensors(folder):
    import torch.distributed.checkpoint as dcp

    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key: torch.zeros(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(tensors, checkpoint_id=folder)
    return tensors


def last_checkpoint(folder):
    return run_ranks(read_tensors, 1, max(folder.glob("iter_*")))[0]


def by_iteration(log):
    """An iteration that overflowed has no loss."""
    found = re.findall(r"iteration +(\d+)/.* lm loss: (\S+)", log)
    return {int(number): float(loss) for number, loss in found}


def run_and_resume(tmp_path, corpus, before, after, world_size, step=3):
    """The losses after `step`, of a run on two ranks and of one that went on from its save."""
    first = train(tmp_path / "first", corpus, f"{before} --save saved", 2)
    after += f" --load {tmp_path}/first/saved --ckpt-step {step} --save saved"
    second = train(tmp_path / "second", corpus, after, world_size)
    assert losses(first)[-1] < losses(first)[0]
    compared = step + 1, step + 3  # older releases log a start's second loss as an average
    whole, resumed = (by_iteration(log) for log in (first, second))
    assert min(resumed) > step
    return ([run[n] for n in compared if n in run] for run in (whole, resumed))


def case(name, flags, *marks):
    return pytest.param(flags, id=name, marks=marks)


@pytest.mark.parametrize(
    "flags",
    [
        case("offload-bf16", f"{LLAMA} {OFFLOAD} {OVERLAP} --bf16"),
        case("offload-fp16", f"{OFFLOAD} {FP16} --optimizer-offload-fraction 0.5", slow),
        case("offload-torch", f"{MOE} {OFFLOAD} --ckpt-format torch", slow),
        case("zero-bf16", f"{LLAMA} --zero-stage 2 {OVERLAP} --bf16 --eval-iters 1", needs_fsdp),
        case(
            "zero-fp16",
            f"--zero-stage 2 {FP16} --log-params-norm --log-num-zeros-in-grad",
            needs_fsdp,
            slow,
        ),
        case("zero-tp-ep", f"{MOE} {TP2} --zero-stage 2 {EP2}", needs_ep, slow),
    ],
)
@pytest.mark.long
def test_resuming_continues_bit_for_bit(flags, tmp_path, corpus):
    flags, step = f"{SMALL} {flags}", 6 if "--fp16" in flags else 3
    whole, resumed = run_and_resume(tmp_path, corpus, flags, flags, 2, step)
    assert resumed == whole != []
    if "--ckpt-format torch" not in flags:
        first, second = (last_checkpoint(tmp_path / run / "saved") for run in ("first", "second"))
        assert any(tensor.any() for key, tensor in first.items() if "exp_avg" in key)
        torch.testing.assert_close(second, first, rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    ("before", "world_size", "after"),
    [
        pytest.param(OFFLOAD, 1, "--zero-stage 1", id="from-offload"),
        pytest.param("--zero-stage 1", 2, f"{OFFLOAD} {TP2}", id="to-offload"),
        pytest.param(
            "--zero-stage 2 --no-save-rng", 1, "--zero-stage 2", id="zero-fewer", marks=needs_tp
        ),
        pytest.param("--zero-stage 2", 4, f"--zero-stage 2 {TP2}", id="zero-more", marks=needs_tp),
    ],
)
def test_resuming_otherwise_keeps_the_moments(before, world_size, after, tmp_path, corpus):
    flags = f"{LLAMA} {EXACT}"
    both = f"{flags} {before}", f"{flags} {after}"
    whole, resumed = run_and_resume(tmp_path, corpus, *both, world_size)
    assert len(whole) == 2
    assert resumed == pytest.approx(whole, rel=1e-5)


@slow
@needs_tp
@pytest.mark.long
def test_stage_2_follows_the_loss_curve_of_ddp_with_dropout_under_tp(tmp_path, corpus):
    flags = f"{SMALL} {TP2} --adam-eps 1e-4"
    ddp, zero = (
        losses(train(tmp_path / str(stage), corpus, f"{flags} --zero-stage {stage}", 2))
        for stage in (0, 2)
    )
    assert len(ddp) == 6
    assert zero == pytest.approx(ddp, rel=1e-5)


@slow
@needs_fsdp
@pytest.mark.long
def test_stage_2_takes_weights_alone_from_its_format_and_refuses_others(tmp_path, corpus):
    flags = f"{SMALL} --bf16 --train-iters 2 --zero-stage 2"
    fresh = losses(train(tmp_path / "first", corpus, f"{flags} --save saved"))
    tuned = losses(train(tmp_path, corpus, f"{flags} --load first/saved --finetune"))
    assert tuned[0] < fresh[0] - 0.2
    train(tmp_path, corpus, f"{flags} --zero-stage 1 --save other")
    with pytest.raises(RankError, match="loads only the fsdp_dtensor format"):
        train(tmp_path, corpus, f"{flags} --load other")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer-cpu-offload", "needs --use-distributed-optimizer"),
        (f"{OFFLOAD} --exp-avg-dtype fp16", "--exp-avg-dtype fp16: it keeps fp32"),
        pytest.param(
            "--zero-stage 2 --ckpt-format torch", "support --ckpt-format torch", marks=needs_fsdp
        ),
        pytest.param(
            f"--zero-stage 2 --pipeline-model-parallel-size 2 {OFFLOAD}",
            r"--pipeline-model-parallel-size 2.*\s+.*support --optimizer-cpu-offload",
            marks=needs_fsdp,
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(flags, message, tmp_path, corpus):
    with pytest.raises(RankError, match=message):
        train(tmp_path, corpus, flags, 2)
