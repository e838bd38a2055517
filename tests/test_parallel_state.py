import os

import pytest

from mindspeed_ext import settings
from tests.patches.process_groups import worlds
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane


def getters():
    from megatron.core import parallel_state as mpu

    from mindspeed_ext import parallel_state as ours

    def agreed():
        answer = mpu.get_expert_model_parallel_rank(), mpu.get_expert_model_parallel_world_size()
        assert (ours.get_expert_parallel_rank(), ours.get_expert_parallel_world_size()) == answer
        assert ours.get_expert_model_parallel_rank() == answer[0]
        assert ours.get_expert_model_parallel_world_size() == answer[1]
        assert ours.get_expert_parallel_group() is mpu.get_expert_model_parallel_group()
        return answer

    for order, rank in ((None, 2), ("ep-tp-dp-pp", 1)):
        with settings.override(expert_parallel_order=order), worlds.fake_world(16, 5):
            mpu.initialize_model_parallel(
                2, expert_model_parallel_size=4, create_gloo_process_groups=False
            )
            assert agreed() == (rank, 4)
            for module, override in ((ours, (6, 7)), (mpu, (8, 9))):
                module.set_expert_model_parallel_rank(override[0])
                module.set_expert_model_parallel_world_size(override[1])
                assert agreed() == override


def test_our_getters_and_setters_agree_with_megatrons():
    run_ranks(getters, 1)


def node_info(cases):
    from megatron.core import parallel_state as mpu

    from mindspeed_ext.parallel_state import get_pipeline_model_parallel_node_info

    os.environ["LOCAL_WORLD_SIZE"] = "8"
    answers = []
    for world_size, rank, pp, order in cases:
        with worlds.fake_world(world_size, rank):
            mpu.initialize_model_parallel(1, pp, order=order, create_gloo_process_groups=False)
            answers.append(get_pipeline_model_parallel_node_info())
    return answers


def test_node_info_gives_the_stage_of_each_local_rank():
    expected = {
        (16, 3, 4, "tp-dp-pp"): [0, 0, 0, 0, 1, 1, 1, 1],
        (16, 8, 4, "tp-dp-pp"): [1, 1, 1, 1, 2, 2, 2, 2],
        (16, 8, 4, "tp-pp-dp"): [0, 1, 1, 2, 0, 1, 1, 2],
        (16, 0, 1, "tp-dp-pp"): [2] * 8,
        (12, 11, 2, "tp-dp-pp"): [2] * 4,
    }
    assert run_ranks(node_info, 1, list(expected)) == [list(expected.values())]
