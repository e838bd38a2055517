"""Our flags, and NVIDIA's, in Megatron's parser."""

import pytest

from tests.ranks import RankError
from tests.training.launch import needs_script, train

pytestmark = [needs_script, pytest.mark.lane]


def test_help_lists_our_flags_beside_megatrons(tmp_path, corpus):
    text = train(tmp_path, corpus, "--help")
    for flag in ("--optimization-level", "--use-fused-rmsnorm", "--tensor-model-parallel-size"):
        assert flag in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp8-format hybrid --tp-comm-overlap", "--fp8-format needs .*--tp-comm-overlap needs"),
        ("--enable-cuda-graph", "--enable-cuda-graph needs CUDA"),
        ("--num-experts 2 --moe-token-dispatcher-type flex", "flex needs CUDA"),
        (
            "--use-torch-fsdp2 --use-precision-aware-optimizer",
            "aware-optimizer needs .*2 needs CUDA",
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
