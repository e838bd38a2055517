"""Stop and resume Megatron's own training loop."""

from tests.checkpoints.loop import NO_DROPOUT, assert_close, assert_identical, pretrain
from tests.training.launch import needs_script

pytestmark = needs_script


def test_the_same_layout_continues_bit_for_bit(tmp_path, corpus):
    flags = f"--use-distributed-optimizer --bf16 --save {tmp_path} --save-interval 3"
    whole = pretrain(tmp_path, corpus, flags, 2)
    rest = pretrain(tmp_path, corpus, f"{flags} --load {tmp_path} --ckpt-step 3", 2)
    assert list(rest[0].losses) == [4, 5, 6]
    assert_identical(rest, whole)


def test_another_layout_continues_within_rounding(tmp_path, corpus):
    flags = f"{NO_DROPOUT} --save {tmp_path} --save-interval 3"
    whole = pretrain(tmp_path, corpus, flags)
    flags += f" --load {tmp_path} --ckpt-step 3 --pipeline-model-parallel-size 2"
    assert_close(pretrain(tmp_path, corpus, flags, 2), whole)
