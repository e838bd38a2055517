"""What context parallelism on local layers refuses, before the first step."""

from typing import Any

import torch.distributed as dist

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import site
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.groups import ContextGroups
from mindspeed_ext.rules import book


def check_module(module: Any, groups: ContextGroups) -> None:
    """For a model built in code: the rules, and the sizes that only its config gives."""
    from megatron.core import parallel_state

    config = module.config
    split = {"context_parallel_size": groups.whole.size, "transformer_impl": "local"}
    site.check(vars(config) | split, topics=[book.CP])
    ours = dist.get_process_group_ranks(parallel_state.get_context_parallel_group())
    theirs = getattr(getattr(module, "pg_collection", None), "cp", None)
    if config.context_parallel_size != len(ours):
        raise ConfigError(
            f"the config has context_parallel_size {config.context_parallel_size}, "
            f"but initialize_model_parallel made groups of {len(ours)}"
        )
    if theirs is not None and dist.get_process_group_ranks(theirs) != ours:
        raise ConfigError(
            "context-parallel attention uses the groups of initialize_model_parallel, "
            "but this model's pg_collection.cp has other ranks"
        )
    heads = module.num_attention_heads_per_partition
    factors = {"TP": config.num_attention_heads // heads, "Ulysses degree": groups.ulysses.size}
    if groups.whole.size == len(ours):  # 2D TP shares out heads in its own way.
        require_divisible("num_attention_heads", config.num_attention_heads, factors)
