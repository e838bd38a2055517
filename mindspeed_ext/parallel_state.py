"""Process groups under MindSpeed's names. No answer is kept, so none outlives its group."""

import os

from mindspeed_ext import megatron_adaptor  # noqa: F401

# isort: split
import torch
from megatron.core import parallel_state as megatron

from mindspeed_ext.patches.expert_groups import regenerate
from mindspeed_ext.patches.high_availability.replicas import *  # noqa: F403
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patches.process_groups.getters import *  # noqa: F403

FIRST_STAGE, MIDDLE_STAGE, LAST_STAGE = range(3)

get_expert_parallel_group = megatron.get_expert_model_parallel_group
get_expert_model_parallel_rank = megatron.get_expert_model_parallel_rank
get_expert_model_parallel_world_size = megatron.get_expert_model_parallel_world_size
get_expert_parallel_rank = get_expert_model_parallel_rank
get_expert_parallel_world_size = get_expert_model_parallel_world_size
#: They override what our getters and Megatron's report; None ends the override.
set_expert_model_parallel_rank = megatron.set_expert_model_parallel_rank
set_expert_model_parallel_world_size = megatron.set_expert_model_parallel_world_size


def get_pipeline_model_parallel_node_info() -> list[int]:
    """For each rank on this node: 0 on the first pipeline stage, 2 on the last, 1 between.

    A lone stage counts as the last. The node has LOCAL_WORLD_SIZE ranks, or one for each device.
    """
    _, layout = state.require_layout("get_pipeline_model_parallel_node_info")
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count())
    first = torch.distributed.get_rank() // per_node * per_node
    ranks = (rank for rank in range(first, first + per_node) if rank in layout.ranks)
    ends = {0: FIRST_STAGE, layout.pp - 1: LAST_STAGE}
    return [ends.get(layout.dense.coordinate(rank, "pp"), MIDDLE_STAGE) for rank in ranks]


def regenerate_expert_groups(
    expert_model_parallel_size: int,
    expert_tensor_parallel_size: int | None = None,
    expert_parallel_order: str | None = None,
) -> None:
    """Rebuild the expert groups for new sizes and free the old ones. Call it on every rank.

    What is not given stays as it is. Raises ConfigError on every rank, with the old groups
    intact, if the sizes cannot work or a MoE layer built on the old groups is alive.
    """
    regenerate.regenerate(
        expert_model_parallel_size, expert_tensor_parallel_size, expert_parallel_order
    )
