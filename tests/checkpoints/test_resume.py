"""Stop and resume Megatron's own training loop."""

import shutil

import pytest
import torch

from mindspeed_ext.patches import release
from tests.checkpoints import accelerators
from tests.checkpoints.loop import NO_DROPOUT, assert_close, assert_identical, pretrain, wrap
from tests.ranks import RankError
from tests.training.launch import LLAMA, needs_script

pytestmark = needs_script

SMALL = "--num-layers 2 --train-iters 4 --save-interval 2"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --ddp-bucket-size 3000"
MOE = f"{LLAMA} --num-experts 2 --moe-aux-loss-coeff 0 --moe-token-dispatcher-type alltoall"
TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
PP2 = "--pipeline-model-parallel-size 2"
EP2 = "--expert-model-parallel-size 2"
FP16 = "--fp16 --initial-loss-scale 1024 --loss-scale-window 1"


def _draw_unequally():
    """As replicas do whose batches differ in length."""

    def step(original, *args, **kwargs):
        torch.rand(1 + torch.distributed.get_rank())
        return original(*args, **kwargs)

    wrap("megatron.training.training.train_step", step)


def resume(folder):
    return f"--load {folder} --ckpt-step 2"


@pytest.mark.parametrize(
    "flags",
    [
        f"{SHARDED} {FP16} --dataloader-type cyclic",
        pytest.param(f"{SHARDED} --bf16 --ckpt-format torch", marks=pytest.mark.slow),
    ],
    ids=["torch_dist", "torch"],
)
@pytest.mark.lane
def test_the_same_layout_continues_bit_for_bit(tmp_path, corpus, flags):
    whole = pretrain(tmp_path, corpus, f"{SMALL} {flags} --save {tmp_path}", 2, _draw_unequally)
    rest = pretrain(tmp_path, corpus, f"{SMALL} {flags} {resume(tmp_path)}", 2, _draw_unequally)
    assert list(rest[0].losses) == [3, 4]
    assert_identical(rest, whole)
    assert "reseeded" not in rest[0].log


@pytest.mark.lane
def test_another_layout_continues_within_rounding(tmp_path, corpus):
    """The vocabulary would pad to 384 rows at TP 1, and to 512 at TP 2."""
    flags = f"{SMALL} {MOE} {SHARDED} {NO_DROPOUT} --vocab-size 300"
    whole = pretrain(tmp_path, corpus, f"{flags} {EP2} --save {tmp_path}", 2)
    rest = pretrain(tmp_path, corpus, f"{flags} {resume(tmp_path)} {TP2} --optimization-level 0", 2)
    assert_close(rest, whole)
    assert "reseeded, so dropout will differ: TP was 1 and is 2, EP was 2 and is 1" in rest[0].log
    assert not torch.equal(*(rank.rng["model-parallel-rng"] for rank in rest))


def _as_on_an_accelerator():
    def rng_state(original, *args, **kwargs):
        result = original(*args, **kwargs)
        (rng_states,) = getattr(result, "data", result)
        philox = torch.zeros(16, dtype=torch.uint8)
        named = dict.fromkeys(rng_states["rng_tracker_states"], philox)
        rng_states.update(cuda_rng_state=philox, rng_tracker_states=named)
        return result

    def save(original, *args, **kwargs):
        with accelerators.tagged("cuda:0"):
            return original(*args, **kwargs)

    wrap("megatron.training.checkpointing.get_rng_state", rng_state)
    wrap("megatron.training.checkpointing.save_checkpoint", save)


def test_another_device_continues_with_new_rng_states(tmp_path, corpus):
    flags = f"{SMALL} {NO_DROPOUT} {FP16}"
    (whole,) = pretrain(tmp_path, corpus, f"{flags} --save {tmp_path}", 1, _as_on_an_accelerator)
    (rest,) = pretrain(tmp_path, corpus, f"{flags} {resume(tmp_path)}")
    assert "reseeded, so dropout will differ: the checkpoint is from another kind" in rest.log
    assert not torch.equal(rest.rng["default"], whole.rng["default"])
    rest.rng = whole.rng
    assert_identical([rest], [whole])


def _with_stock_checkpointing():
    """Validating the arguments registers each feature's patches anew."""
    from mindspeed_ext.features.checkpoints import Checkpoints

    Checkpoints.prepare_args = Checkpoints.register_patches = lambda *args: None


@pytest.mark.slow
def test_megatron_and_we_read_each_others_checkpoints(tmp_path, corpus):
    flags = f"{SMALL} --use-distributed-optimizer --train-iters 6"
    whole = pretrain(tmp_path, corpus, f"{flags} --save {tmp_path}/ours", 2)
    theirs = f"{flags} {resume(tmp_path / 'ours')} --save {tmp_path}/theirs --exit-interval 4"
    pretrain(tmp_path, corpus, theirs, 2, _with_stock_checkpointing)
    shutil.rmtree(tmp_path / "ours")
    flags += f" --load {tmp_path}/theirs"
    assert_identical(pretrain(tmp_path, corpus, flags, 2), whole)
    if release.at_least("0.16"):
        with pytest.raises(RankError, match=r"PP was 1 and is 2, but .* dp_reshardable format"):
            pretrain(tmp_path, corpus, f"{flags} {PP2}", 2)
