"""Tools for code that runs inside a rank."""

import inspect
from contextlib import contextmanager

from mindspeed_ext.hccl.names import MINDSPEED_GROUPS

#: Group names by `group_desc`.
NAMES = {
    "default_pg": "default_group",
    "TENSOR_MODEL_PARALLEL_GROUP": "tp",
    "CONTEXT_PARALLEL_GROUP": "cp",
    "HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L0": "hcp",
    "HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L1": "hcp",
    "DATA_PARALLEL_GROUP": "dp",
    "DATA_PARALLEL_GROUP_WITH_CP": "dp_cp",
    "INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "intra_dp_cp",
    "INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "inter_dp_cp",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "MODEL_PARALLEL_GROUP": "mp",
    "EMBEDDING_GROUP": "embd",
    "POSITION_EMBEDDING_GROUP": "pos_embd",
    "TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tp_cp",
    "TENSOR_AND_DATA_PARALLEL_GROUP": "tp_dp",
    "TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP": "tp_dp_cp",
    "EXPERT_MODEL_PARALLEL_GROUP": "ep",
    "EXPERT_TENSOR_PARALLEL_GROUP": "ep_tp",
    "EXPERT_DATA_PARALLEL_GROUP": "ep_dp",
    "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L0": "intra_ep_dp",
    "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L1": "inter_ep_dp",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "tp_ep_mp",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": "tp_ep_pp",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP": "tp_ep_pp",
    "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP": "intra_dist_opt_instance",
    **{name.upper(): name for name in MINDSPEED_GROUPS},
}


def degrees(layout):
    """The arguments of `initialize_model_parallel` that ask for `layout`."""
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.expert_tp,
        "hierarchical_context_parallel_sizes": list(layout.cp_levels) or None,
        "num_distributed_optimizer_instances": layout.optimizer_instances,
        "order": layout.order,
    }


def stock_initializer():
    """Megatron's own; our inner wrappers pass everything through when it is called directly."""
    from megatron.core import parallel_state

    return inspect.unwrap(parallel_state.initialize_model_parallel)


@contextmanager
def fake_world(world_size, rank=0):
    """Stand in for one rank of a large world, on torch's fake backend."""
    import torch.distributed as dist
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


@contextmanager
def new_groups():
    """Record the arguments of every `new_group` call, and its result as "group"."""
    import torch.distributed as dist

    calls, original = [], dist.new_group

    def record(**arguments):
        calls.append({**arguments, "group": original(**arguments)})
        return calls[-1]["group"]

    dist.new_group = record
    try:
        yield calls
    finally:
        dist.new_group = original


_GETTERS = {
    "tp": "tensor_model_parallel",
    "cp": "context_parallel",
    "dp": "data_parallel",
    "pp": "pipeline_model_parallel",
    "mp": "model_parallel",
    "tp_cp": "tensor_and_context_parallel",
    "tp_dp": "tensor_and_data_parallel",
    "embd": "embedding",
    "pos_embd": "position_embedding",
    "ep": "expert_model_parallel",
    "ep_tp": "expert_tensor_parallel",
    "ep_dp": "expert_data_parallel",
    "tp_ep_mp": "expert_tensor_and_model_parallel",
    "tp_ep_pp": "expert_tensor_model_pipeline_parallel",
    "intra_dist_opt_instance": "intra_distributed_optimizer_instance",
}


def groups_by_name():
    """This rank's device groups, as Megatron's getters give them."""
    import torch.distributed as dist
    from megatron.core import parallel_state as mpu

    groups = {
        "default_group": dist.group.WORLD,
        "dp_cp": mpu.get_data_parallel_group(with_context_parallel=True),
        "tp_dp_cp": mpu.get_tensor_and_data_parallel_group(with_context_parallel=True),
    }
    for name, stem in _GETTERS.items():
        try:
            groups[name] = getattr(mpu, f"get_{stem}_group")()
        except (AssertionError, AttributeError):
            assert name in ("embd", "pos_embd", "intra_dist_opt_instance")
    return groups


def ranks_by_name():
    import torch.distributed as dist

    return {name: dist.get_process_group_ranks(g) for name, g in groups_by_name().items()}


def assert_groups_follow(layout):
    """Megatron's getters give this rank its groups out of `layout`."""
    import torch.distributed as dist

    for name, ranks in ranks_by_name().items():
        assert dist.get_rank() in ranks and ranks in layout.groups(name), name
