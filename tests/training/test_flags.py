"""Our flags, and NVIDIA's, in Megatron's parser."""

import pytest

from mindspeed_ext.patches import release
from tests.ranks import RankError
from tests.training.launch import CHECKOUT, needs_script, train

pytestmark = [needs_script, pytest.mark.lane]


def test_help_lists_our_flags_beside_megatrons(tmp_path, corpus):
    text = train(tmp_path, corpus, "--help")
    for flag in ("--optimization-level", "--use-fused-rmsnorm", "--tensor-model-parallel-size"):
        assert flag in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--fp8-format hybrid --tp-comm-overlap",
            r"--fp8-format hybrid needs .*\s+--tp-comm-overlap needs",
        ),
        ("--enable-cuda-graph", "--enable-cuda-graph needs CUDA"),
        ("--num-experts 2 --moe-token-dispatcher-type flex", "flex needs CUDA"),
        (
            "--use-torch-fsdp2 --use-precision-aware-optimizer",
            r"aware-optimizer needs .*\s+--use-torch-fsdp2 needs CUDA",
        ),
        ("--multi-latent-attention", "--multi-latent-attention needs"),
        ("--yaml-cfg job.yaml", "--yaml-cfg is not supported"),
        ("--split 9999,1,0", "the valid split of .* has no tokens"),
        ("--optimization-level 3", "SystemExit: 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags, message, tmp_path, corpus):
    with pytest.raises(RankError, match=message):
        train(tmp_path, corpus, flags, 2)


@pytest.mark.skipif(bool(CHECKOUT) or release.at_least("0.21"), reason="our own loss is for 0.19")
def test_our_script_refuses_what_its_own_loss_lacks(tmp_path, corpus):
    with pytest.raises(RankError, match=r"--check-for-spiky-loss needs the pretrain_gpt\.py of"):
        train(tmp_path, corpus, "--check-for-spiky-loss")


def test_a_loss_that_is_not_finite_stops_the_job(tmp_path, corpus):
    with pytest.raises(RankError, match=r"found NaN.* loss"):
        train(tmp_path, corpus, "--init-method-std 1e38 --rerun-mode disabled")
