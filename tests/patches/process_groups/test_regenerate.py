import weakref
from dataclasses import replace

import pytest

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import Job
from mindspeed_ext.process_groups.layout import Layout
from tests.patches.process_groups import worlds
from tests.ranks import parity_report, run_ranks

EXPERT_GROUPS = {"ep", "ep_tp", "ep_dp", "tp_ep_mp", "tp_ep_pp"}
MOE = {"num_layers": 2, "num_moe_experts": 4, "moe_router_topk": 2}


def rebuild():
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state as mpu

    from mindspeed_ext import parallel_state

    collection = mpu.initialize_model_parallel(2)
    before = {name: weakref.ref(group) for name, group in worlds.groups_by_name().items()}
    old_gloo_group = weakref.ref(mpu.get_expert_data_parallel_group_gloo())
    count = len(dist.distributed_c10d._world.pg_map)
    parallel_state.set_expert_model_parallel_world_size(9)

    with settings.override(expert_model_parallel_size=1):
        parallel_state.regenerate_expert_groups(2, expert_tensor_parallel_size=1)
        assert settings.get().expert_model_parallel_size == 2
    worlds.assert_groups_follow(Layout(4, tp=2, ep=2, expert_tp=1))
    assert parallel_state.get_expert_parallel_world_size() == 2
    for name, group in worlds.groups_by_name().items():
        assert before[name]() is (None if name in EXPERT_GROUPS else group), name
    assert old_gloo_group() is None
    assert len(dist.distributed_c10d._world.pg_map) == count
    assert collection is None or collection.ep is mpu.get_expert_model_parallel_group()
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=mpu.get_expert_data_parallel_group_gloo())

    parallel_state.regenerate_expert_groups(2, 2, "ep-tp-dp-pp")
    assert settings.get().expert_parallel_order == "ep-tp-dp-pp"
    worlds.assert_groups_follow(Layout(4, tp=2, ep=2, expert_order="ep-tp-dp-pp"))
    return total.item()


@pytest.mark.lane
def test_only_the_expert_groups_are_rebuilt_and_the_old_ones_are_freed():
    assert run_ranks(rebuild, 4) == [0 + 2, 1 + 3, 0 + 2, 1 + 3]


def rebuild_instances():
    from megatron.core import parallel_state as mpu

    from mindspeed_ext import parallel_state

    def ranks_kept():
        import torch.distributed as dist

        kept = vars(mpu).items()
        groups = {name: g for name, g in kept if isinstance(g, dist.ProcessGroup)}
        ranks = {name: dist.get_process_group_ranks(group) for name, group in groups.items()}
        return ranks, getattr(mpu, "_EXPERT_MODEL_PARALLEL_RANKS", None)

    old = Layout(32, tp=2, pp=2, optimizer_instances=2)
    with worlds.fake_world(32, 13):
        mpu.initialize_model_parallel(**worlds.degrees(old), create_gloo_process_groups=False)
        parallel_state.regenerate_expert_groups(4, 1)
        rebuilt = ranks_kept()
    with worlds.fake_world(32, 13):
        new = worlds.degrees(replace(old, ep=4, expert_tp=1))
        worlds.stock_initializer()(**new, create_gloo_process_groups=False)
        assert rebuilt == ranks_kept()


@pytest.mark.lane
def test_all_of_megatrons_state_is_as_if_it_had_started_with_the_new_sizes():
    run_ranks(rebuild_instances, 1)


def refusals():
    import torch.distributed as dist
    from megatron.core import parallel_state as mpu
    from megatron.core import tensor_parallel

    from mindspeed_ext.parallel_state import regenerate_expert_groups
    from mindspeed_ext.parity import model

    with pytest.raises(ConfigError, match="needs initialize_model_parallel"):
        regenerate_expert_groups(2)
    mpu.initialize_model_parallel()
    before = worlds.groups_by_name()
    with pytest.raises(ConfigError, match="EP 3 x PP 1 = 3"):
        regenerate_expert_groups(3)
    with pytest.raises(ConfigError, match="same sizes and order on every rank"):
        regenerate_expert_groups(1 + dist.get_rank())
    with pytest.raises(ConfigError, match=["same sizes", "not divisible"][dist.get_rank()]):
        regenerate_expert_groups(2 + dist.get_rank())
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    job = Job(model=MOE)
    chunks = model.build_chunks(job, model.transformer_config(job))
    if dist.get_rank() == 0:
        chunks.clear()
    with pytest.raises(ConfigError, match="before a model is built"):
        regenerate_expert_groups(2)
    assert worlds.groups_by_name() == before
    chunks.clear()
    regenerate_expert_groups(2)
    return mpu.get_expert_model_parallel_world_size()


def test_every_rank_refuses_and_keeps_its_groups():
    assert run_ranks(refusals, 2) == [2, 2]


def train_on_rebuilt_groups(job):
    from megatron.core import parallel_state as mpu

    from mindspeed_ext.parallel_state import regenerate_expert_groups
    from mindspeed_ext.parity.trainer import train

    initialize = mpu.initialize_model_parallel

    def initialize_then_rebuild(**degrees):
        initialize(**degrees | {"expert_model_parallel_size": 1})
        regenerate_expert_groups(degrees["expert_model_parallel_size"])

    mpu.initialize_model_parallel = initialize_then_rebuild
    return train(job)


def test_training_on_rebuilt_groups_matches_one_process():
    job = Job(
        4, MOE, layout={"expert_model_parallel_size": 2}, ddp={"use_distributed_optimizer": True}
    )
    assert parity_report(job, train_on_rebuilt_groups).failures() == []


def expert_draws():
    """A number from the stream that initializes experts, on rebuilt groups and on fresh ones."""
    import torch
    from megatron.core import parallel_state as mpu
    from megatron.core import tensor_parallel

    from mindspeed_ext.parallel_state import regenerate_expert_groups
    from mindspeed_ext.parity.model import accepted

    def draw(first_ep, ep):
        mpu.initialize_model_parallel(expert_model_parallel_size=first_ep)
        seed = tensor_parallel.model_parallel_cuda_manual_seed
        seed(7, **accepted(seed, ep_rank=mpu.get_expert_model_parallel_rank()))
        if ep != first_ep:
            regenerate_expert_groups(ep)
        stream = tensor_parallel.get_expert_parallel_rng_tracker_name()
        with tensor_parallel.get_cuda_rng_tracker().fork(stream):
            number = torch.rand(1, device="cuda").item()
        mpu.destroy_model_parallel()
        return number

    return [draw(2, 1), draw(1, 2)], [draw(1, 1), draw(2, 2)]


@pytest.mark.lane
def test_experts_are_seeded_by_their_new_ranks():
    (first, first_fresh), (second, second_fresh) = run_ranks(expert_draws, 2)
    assert (first, second) == (first_fresh, second_fresh)
    assert first[0] == second[0] and first[1] != second[1]  # replicas, then different experts
