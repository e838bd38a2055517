"""Through the entry script: its own cut of the batch, its rotary tables and its loss."""

import pytest

from tests.checkpoints.loop import NO_DROPOUT, assert_close, assert_identical, pretrain
from tests.ranks import RankError
from tests.training.launch import LLAMA, needs_script

pytestmark = needs_script

SHORT = f"{LLAMA} --num-layers 2 --train-iters 3 --global-batch-size 4 --eval-iters 1"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
CP2, CP4 = "--context-parallel-size 2", "--context-parallel-size 4"


@pytest.mark.parametrize(
    ("model", "layout", "world_size"),
    [
        (DOCUMENTS, f"{CP2} --cp-comm-type p2p a2a", 2),
        pytest.param(
            "--calculate-per-token-loss --eod-mask-loss",
            f"{CP4} --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2 "
            "--use-cp-send-recv-overlap --optimization-level 0",
            4,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["documents", "hybrid"],
)
def test_matches_one_process(tmp_path, corpus, model, layout, world_size):
    flags = f"{SHORT} {NO_DROPOUT} {model}"
    expected = pretrain(tmp_path / "one", corpus, f"{flags} --optimization-level 0")
    assert_close(pretrain(tmp_path / "many", corpus, f"{flags} {layout}", world_size), expected)


@pytest.mark.slow
def test_with_dropout_recomputing_and_resuming_change_no_bit(tmp_path, corpus):
    flags = f"{SHORT} {CP2} --eval-iters 0"
    expected = pretrain(tmp_path / "plain", corpus, flags, 2)
    flags += " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    flags += " --save saved --load saved --save-interval 2"
    pretrain(tmp_path / "again", corpus, f"{flags} --exit-interval 2", 2)
    assert_identical(pretrain(tmp_path / "again", corpus, flags, 2), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-length 30", r"--seq-length 30 is not divisible by .* = 4 \(30 = 7 x 4 \+ 2\)"),
        ("--attention-backend unfused", "--attention-backend unfused asks for stock attention"),
    ],
)
def test_refused_before_training(tmp_path, corpus, flags, message):
    with pytest.raises(RankError, match=message):
        pretrain(tmp_path, corpus, f"{CP2} {flags}", 2)
