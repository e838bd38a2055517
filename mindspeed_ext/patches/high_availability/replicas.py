"""The replica groups under MindSpeed's names. They are Megatron's optimizer instances."""

from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state as mpu

from mindspeed_ext.patches import changes, release


def ttp_get_dp_cp_replica_group() -> Any:
    """The part of this rank's DP x CP group over which one copy of the optimizer is sharded."""
    return mpu.get_data_parallel_group(with_context_parallel=True, partial_data_parallel=True)


def ttp_get_dp_cp_replica_group_gloo() -> Any:
    return mpu.get_data_parallel_group_gloo(with_context_parallel=True, partial_data_parallel=True)


def ttp_get_dp_ep_replica_group() -> Any:
    """The same part of the expert DP group."""
    if not release.has(changes.EXPERT_OPTIMIZER_INSTANCES):  # experts stay with the dense layers
        return ttp_get_dp_cp_replica_group()
    return mpu.get_expert_data_parallel_group(partial_expert_data_parallel=True)


def ttp_get_dp_ep_replica_group_gloo() -> Any:
    if not release.has(changes.EXPERT_OPTIMIZER_INSTANCES):
        return ttp_get_dp_cp_replica_group_gloo()
    return mpu.get_expert_data_parallel_group_gloo(partial_expert_data_parallel=True)


def ttp_get_dp_cp_ranks() -> list[int]:
    """The ranks of the whole DP x CP group, all replicas together."""
    return dist.get_process_group_ranks(mpu.get_data_parallel_group(with_context_parallel=True))


def ttp_get_dp_ep_ranks() -> list[int]:
    return dist.get_process_group_ranks(mpu.get_expert_data_parallel_group())


def ttp_get_dp_ranks() -> list[int]:
    return dist.get_process_group_ranks(mpu.get_data_parallel_group())


def ttp_get_replica_dp_num() -> int:
    """Into how many replica groups the DP x CP group is cut."""
    return len(ttp_get_dp_cp_ranks()) // int(ttp_get_dp_cp_replica_group().size())
