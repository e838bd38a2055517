"""What context parallelism on local layers refuses, before the first step."""

from argparse import Namespace
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.attention import is_local
from mindspeed_ext.process_groups import schemes
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.groups import ContextGroups
from mindspeed_ext.utils.flags import flag
from mindspeed_ext.utils.flags import given as given_flags

#: Arguments or config fields: (the one value that works, what to do instead).
_FIXED: dict[str, tuple[Any, str]] = {
    "hybrid_context_parallel": (False, "use one size for all microbatches"),
    "dynamic_context_parallel": (False, "use one size for all microbatches"),
    "dataloader_inter_document_masking": (False, "use --reset-attention-mask"),
    "sequence_packing_scheduler": (None, "pack in the dataset, as --sft does"),
    "attention_cp_layout": ("zigzag", "use zigzag"),
    "softmax_type": ("vanilla", "use vanilla"),
    "attn_logit_softcapping": (None, "train without it"),
}


def _refuse_fields(values: Any) -> None:
    for name, (works, advice) in _FIXED.items():
        if (value := getattr(values, name, None)) not in (None, works):
            given = flag(name) + ("" if value is True else f" {value}")
            raise ConfigError(
                f"context parallelism without Transformer Engine does not support {given}; {advice}"
            )
    backend = getattr(getattr(values, "attention_backend", None), "name", None)
    if backend in ("unfused", "local"):
        raise ConfigError(
            f"--attention-backend {backend} asks for stock attention, which has no context "
            "parallelism; use auto or flash"
        )


def check_args(args: Namespace) -> None:
    """Where the command line shows the problem, no process group need exist to refuse it."""
    dynamic = any(vars(args).get(name) for name in _FIXED if name.endswith("context_parallel"))
    if getattr(args, "context_parallel_size", 1) == 1 and not dynamic:
        return
    if is_local(args):
        _refuse_fields(args)
        return
    names = "context_parallel_algo", "ulysses_degree_in_cp", "cp_window_size"
    for name in given_flags(vars(args), schemes.DEFAULTS).keys() & {
        *names,
        "use_cp_send_recv_overlap",
    }:
        raise ConfigError(
            f"Transformer Engine's context parallelism does not read {flag(name)}; "
            "use --cp-comm-type, or --transformer-impl local"
        )


def check_module(module: Any, groups: ContextGroups) -> None:
    """The same for a model built in code, and the sizes that only its config gives."""
    import torch.distributed as dist
    from megatron.core import parallel_state

    config = module.config
    _refuse_fields(config)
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
