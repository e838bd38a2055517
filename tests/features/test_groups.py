"""The group and HCCL flags, through `configure` and through Megatron's own parser."""

import os
import sys

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from tests.ranks import run_ranks
from tests.training import launch


def configure_badly():
    from mindspeed_ext.megatron_adaptor import configure

    for flags, message in (
        ({"expert_parallel_order": "ep_tp"}, "must join axes"),
        ({"hccl_config": "absent.yaml"}, "cannot read it"),
        ({"hccl_op_mode": "tp:9"}, "from 0 to 6"),
        ({"hccl_group_buffer_adaptive": True}, "needs --seq-length"),
    ):
        with pytest.raises(ConfigError, match=message):
            configure(**flags)


def test_configure_refuses_bad_flags():
    run_ranks(configure_badly, 1)


def parse(cases):
    from megatron.training.arguments import parse_args, validate_args

    os.environ["WORLD_SIZE"] = "12"
    messages = []
    for flags in cases:
        sys.argv = ["pretrain", *f"{launch.BASE} --global-batch-size 24 {flags}".split()]
        with pytest.raises(ConfigError) as refusal:
            validate_args(parse_args())
        messages.append(str(refusal.value))
    return messages


@pytest.mark.lane
@pytest.mark.skipif(not release.has_training(), reason="needs megatron.training")
def test_megatrons_parser_refuses_before_the_world_is_made(tmp_path):
    path = tmp_path / "nccl.yaml"
    path.write_text("tp:\n  max_cta: 4")
    expected = {
        "--tensor-model-parallel-size 8": "Nearest sizes that divide: world size 8 or 16",
        "--expert-model-parallel-size 4 --num-experts 6": "6 is not divisible by EP 4",
        f"--nccl-communicator-config-path {path}": "nccl.yaml:2: unknown key 'max_cta'",
    }
    (messages,) = run_ranks(parse, 1, list(expected))
    for message, part in zip(messages, expected.values(), strict=True):
        assert part in message


MOE = f"""
    {launch.LLAMA} --mock-data --num-layers 2 --train-iters 4 --num-experts 4 --sequence-parallel
    --tensor-model-parallel-size 2 --expert-model-parallel-size 2 --use-distributed-optimizer
    --moe-token-dispatcher-type alltoall --hidden-dropout 0 --attention-dropout 0
    --moe-router-load-balancing-type none --save-interval 2 --ckpt-format torch_dist
"""


@pytest.mark.slow
@launch.needs_script
@pytest.mark.long
def test_megatrons_loop_resumes_under_another_expert_order(tmp_path):
    def train(flags):
        run_ranks(launch.run_script, 4, tmp_path, f"{launch.BASE} {MOE} {flags}".split())
        return "".join((tmp_path / f"rank{rank}.log").read_text() for rank in range(4))

    whole = train("--expert-parallel-order ep-tp-dp-pp --save saved")
    assert "ep: 2 x 2 ranks, first [0,1]" in whole
    resumed = train("--load saved --ckpt-step 2")
    assert "ep: 2 x 2 ranks, first [0,2]" in resumed
    assert launch.losses(resumed) == pytest.approx(launch.losses(whole)[2:], rel=1e-5)
