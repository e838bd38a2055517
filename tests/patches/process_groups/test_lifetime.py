import contextlib
import gc
import io
import os
from datetime import timedelta

import pytest

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.layout import Layout
from tests.patches.process_groups import worlds
from tests.ranks import run_ranks


def real_groups():
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state as mpu

    layout = Layout(4, cp=2, ep=2, expert_tp=2, expert_order="ep-tp")
    with settings.override(expert_parallel_order="ep-tp"), worlds.new_groups() as calls:
        mpu.initialize_model_parallel(**worlds.degrees(layout), distributed_timeout_minutes=7)
    worlds.assert_groups_follow(layout)
    assert {call["timeout"] for call in calls} == {timedelta(minutes=7)}
    assert len({(call["group_desc"], *call["ranks"]) for call in calls}) == len(calls)
    overlap_group = mpu.get_expert_data_parallel_group_gloo()
    assert overlap_group is not mpu.get_expert_data_parallel_group()
    assert dist.get_process_group_ranks(overlap_group) in layout.groups("ep_dp")
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=mpu.get_expert_model_parallel_group())
    dist.barrier()

    mpu.destroy_model_parallel()
    with worlds.new_groups() as calls:
        mpu.initialize_model_parallel(**worlds.degrees(layout), create_gloo_process_groups=False)
    assert calls and not any("GLOO" in call["group_desc"] for call in calls)
    return total.item()


@pytest.mark.lane
def test_groups_honour_order_timeout_and_the_gloo_switch():
    assert run_ranks(real_groups, 4) == [0 + 1, 0 + 1, 2 + 3, 2 + 3]


def cycles(count):
    import torch.distributed as dist
    from megatron.core import parallel_state as mpu

    from mindspeed_ext import parallel_state
    from mindspeed_ext.patches.process_groups import state

    def held():
        return len(dist.distributed_c10d._world.pg_map), len(os.listdir("/proc/self/fd"))

    dist.barrier()
    gc.collect()
    before = held()
    for _ in range(count):
        mpu.initialize_model_parallel(
            context_parallel_size=2, hierarchical_context_parallel_sizes=[2, 1]
        )
        assert len(mpu.get_hierarchical_context_parallel_groups()) == 2
        parallel_state.regenerate_expert_groups(2)
        parallel_state.set_expert_model_parallel_rank(5)
        assert held() > before
        dist.barrier()
        mpu.destroy_model_parallel()
    assert held() == before
    assert state.current is None and state.created == []
    with pytest.raises(ConfigError, match="needs initialize_model_parallel"):
        parallel_state.get_pipeline_model_parallel_node_info()
    with pytest.raises(AssertionError, match="not initialized"):
        parallel_state.get_expert_parallel_group()


@pytest.mark.lane
def test_a_cycle_leaks_no_group_or_descriptor():
    run_ranks(cycles, 2, 2)


def test_50_cycles_leak_no_group_or_descriptor():
    run_ranks(cycles, 2, 50)


def refusals():
    from megatron.core import parallel_state as mpu

    with worlds.new_groups() as calls:
        with pytest.raises(ConfigError, match="world size 2 is not divisible by TP 3"):
            mpu.initialize_model_parallel(3)
        with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read it"):
            mpu.initialize_model_parallel(nccl_communicator_config_path="absent.yaml")
        adaptive = settings.override(hccl_group_buffer_adaptive=True, hidden_size=8)
        with adaptive, pytest.raises(ConfigError, match="needs --seq-length, --micro-batch-size"):
            mpu.initialize_model_parallel()
    assert calls == []
    mpu.initialize_model_parallel(2)
    with pytest.raises(AssertionError, match="already initialized"):
        mpu.initialize_model_parallel(1, 2)
    from mindspeed_ext.patches.process_groups import state

    worlds.assert_groups_follow(state.layout())


def test_every_rank_refuses_before_any_group_is_made():
    run_ranks(refusals, 2)


def log_of(world_size, rank, flags):
    from megatron.core import parallel_state as mpu

    with worlds.fake_world(world_size, rank), contextlib.redirect_stdout(io.StringIO()) as log:
        for _ in range(2 if flags else 1):
            mpu.destroy_model_parallel()
            with settings.override(**flags):
                mpu.initialize_model_parallel(
                    8, 4, expert_model_parallel_size=2, create_gloo_process_groups=False
                )
    return log.getvalue()


def test_rank_0_logs_a_summary_that_is_short_at_16384_ranks():
    (log,) = run_ranks(log_of, 1, 16384, 0, {})
    assert "size 16384: dense tp 8 x cp 1 x dp 512 x pp 4; experts tp 8 x ep 2 x dp 256" in log
    assert "  ep_dp: 64 x 256 ranks, first [0-4080 by 16]\n" in log
    assert len(log.splitlines()) <= 20 and len(log) < 1200
    assert run_ranks(log_of, 1, 64, 1, {}) == [""]


def test_options_without_effect_are_reported_once():
    (log,) = run_ranks(log_of, 1, 64, 0, {"hccl_group_buffer": "tp:64;cp2:8"})
    assert "  tp: 8 x 8 ranks, first [0-7], buffer 64 MB\n" in log
    assert log.count("no group named cp2") == log.count("have no effect on cpu") == 1
