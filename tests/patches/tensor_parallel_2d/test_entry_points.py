"""2D TP through `pretrain_gpt.py`, and as a sub-model."""

import pytest

from mindspeed_ext.patches import release
from tests.checkpoints.loop import NO_DROPOUT, assert_close, assert_identical, pretrain
from tests.dist_train.test_parity import failures
from tests.ranks import RankError
from tests.training import launch

pytestmark = pytest.mark.slow
JOB = f"""
    {launch.LLAMA} {NO_DROPOUT} --num-layers 2 --num-query-groups 4 --global-batch-size 4
    --train-iters 3 --use-distributed-optimizer --save-interval 1
"""
TP4 = "--tensor-model-parallel-size 4"
TWO_D = f"{TP4} --tp-2d --tp-x 2 --tp-y 2 --enable-overlap-ag-with-matmul"
ND = f"{TP4} --use-nd-matmul --nd1-dim1-size 2 --nd2-dim1-size 2 --sequence-parallel"


@launch.needs_script
def test_a_run_goes_from_ordinary_layers_to_2d_and_on_to_nd_matmul(tmp_path, corpus):
    first, second = tmp_path / "first", tmp_path / "second"
    whole = pretrain(tmp_path, corpus, f"{JOB} --save {first}")
    resumed = f"--load {first} --ckpt-step 1 --save {second} --exit-interval 2"
    middle = pretrain(tmp_path, corpus, f"{JOB} {TWO_D} {resumed}", 4)
    assert middle[0].losses == pytest.approx({2: whole[0].losses[2]}, rel=1e-5)
    assert "tp_y_cp: 2 x 2 ranks" in middle[0].log
    last = pretrain(tmp_path, corpus, f"{JOB} {ND} --load {second}", 4)
    assert list(last[0].losses) == [3]
    assert_close(last, whole)


@launch.needs_script
def test_the_torch_format_resumes_on_the_same_grid(tmp_path, corpus):
    flags = f"{JOB} --tensor-model-parallel-size 2 --tp-2d --tp-y 2 --ckpt-format torch"
    flags += " --attention-dropout 0.1 --hidden-dropout 0.1"
    whole = pretrain(tmp_path, corpus, f"{flags} --save saved", 2)
    assert_identical(pretrain(tmp_path, corpus, f"{flags} --load saved --ckpt-step 2", 2), whole)


@launch.needs_script
def test_an_optimizer_saved_rank_by_rank_is_refused_on_another_grid(tmp_path, corpus):
    flags = f"{JOB} --tensor-model-parallel-size 2 --num-layers 1 --exit-interval 1 "
    new = release.at_least("0.16")
    flags += "--dist-ckpt-optim-dp-reshardable" if new else "--no-ckpt-fully-parallel-save"
    pretrain(tmp_path, corpus, f"{flags} --save saved", 2)
    with pytest.raises(RankError, match="the layers had ordinary TP and have 2D TP 1 x 2, but"):
        pretrain(tmp_path, corpus, f"{flags} --tp-2d --tp-y 2 --load saved", 2)


def test_the_sub_models_that_have_tp_are_cut(tmp_path):
    flags = {"tp_2d": True, "tp_y": 2}
    assert failures(tmp_path, "vit:1 gpt:2,tp2", flags=flags, steps=2, microbatches=2) == []
