"""Our layout beside the groups that the installed Megatron makes when left to itself."""

import inspect
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext.process_groups.layout import Layout
from tests.patches.process_groups import worlds
from tests.process_groups.layouts import layouts
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane
seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def groups_made(initialize, layout):
    with worlds.fake_world(layout.world_size), worlds.new_groups() as calls:
        initialize(**worlds.degrees(layout), create_gloo_process_groups=False)
    return [(call["group_desc"], call["ranks"]) for call in calls]


def default_ranks():
    from megatron.core import parallel_state

    @seeded
    @given(layouts())
    def check(layout):
        stock = groups_made(worlds.stock_initializer(), layout)
        # The same calls in the same order, so also none twice.
        assert groups_made(parallel_state.initialize_model_parallel, layout) == stock
        by_name = {}
        for desc, ranks in stock:
            if "GTP" not in desc:
                by_name.setdefault(worlds.NAMES[desc], []).append(sorted(ranks))
        for name, groups in by_name.items():
            assert sorted(layout.groups(name)) == sorted(groups), name

    check()


def test_by_default_the_layout_and_the_wrapper_give_megatrons_groups():
    run_ranks(default_ranks, 1)


def expert_orders():
    from megatron.core import parallel_state

    import mindspeed_ext.settings

    @seeded
    @given(layouts(expert_order=True).filter(lambda layout: layout.ep > 1), st.integers(0, 999))
    def check(layout, rank):
        sizes = {"tp": layout.etp, "ep": layout.ep, "dp": layout.edp, "pp": layout.pp, "cp": 1}
        generator = parallel_state.RankGenerator(**sizes, order=layout.expert_order)
        for name, axes in {"ep": "ep", "ep_tp": "tp", "ep_dp": "dp", "tp_ep_mp": "tp-ep"}.items():
            assert layout.groups(name) == generator.get_ranks(axes)
        flag = mindspeed_ext.settings.override(expert_parallel_order=layout.expert_order)
        with flag, worlds.fake_world(layout.world_size, rank % layout.world_size):
            parallel_state.initialize_model_parallel(
                **worlds.degrees(layout), create_gloo_process_groups=False
            )
            worlds.assert_groups_follow(layout)

    check()


def test_an_expert_order_gives_what_megatrons_generator_gives_for_it():
    run_ranks(expert_orders, 1)


def names_asked_for():
    from megatron.core import parallel_state

    return set(re.findall(r"""get_nccl_options\(\s*["'](\w+)""", inspect.getsource(parallel_state)))


def test_every_group_name_of_this_release_is_accepted():
    from mindspeed_ext.hccl.names import MEGATRON_GROUPS

    (names,) = run_ranks(names_asked_for, 1)
    assert {"tp", "ep_dp"} <= names <= set(MEGATRON_GROUPS)


def other_axis():
    from megatron.core import parallel_state

    import mindspeed_ext.settings
    from mindspeed_ext.errors import ConfigError

    parameters = inspect.signature(parallel_state.initialize_model_parallel).parameters
    axes = {"encoder_pipeline_model_parallel_size": 1, "gtp_remat_size": 2}
    extra = {name: size for name, size in axes.items() if name in parameters}
    if not extra:
        return False

    def made(initialize):
        return groups_made(lambda **sizes: initialize(**sizes, **extra), Layout(8, tp=2))

    assert made(parallel_state.initialize_model_parallel) == made(worlds.stock_initializer())
    flag = mindspeed_ext.settings.override(expert_parallel_order="ep-tp-dp-pp")
    with flag, pytest.raises(ConfigError, match=r"--expert-parallel-order .* does not support"):
        made(parallel_state.initialize_model_parallel)
    return True


def test_a_job_with_an_axis_that_we_lack_keeps_megatrons_ranks():
    if run_ranks(other_axis, 1) == [False]:
        pytest.skip("this release has neither encoder pipelines nor GTP")


def all_gather_groups():
    import torch.distributed as dist
    from megatron.core import parallel_state

    import mindspeed_ext.settings

    if not hasattr(parallel_state, "create_all_gather_groups"):
        return None
    with mindspeed_ext.settings.override(expert_parallel_order="dp-ep"), worlds.fake_world(8):
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=2, create_gloo_process_groups=False
        )
        return list(
            map(dist.get_process_group_ranks, parallel_state.create_all_gather_groups(True))
        )


def test_separate_all_gather_groups_follow_the_expert_order():
    (groups,) = run_ranks(all_gather_groups, 1)
    if groups is None:
        pytest.skip("this release has no create_all_gather_groups")
    assert groups == [list(range(8)), [0, 1, 2, 3]]
