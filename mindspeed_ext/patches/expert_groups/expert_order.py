"""Correct the places where Megatron takes a group's rank order to be its own."""

from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from mindspeed_ext.patches import site
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.rules import book
from mindspeed_ext.utils.attrs import holding

PATCHES = PatchSet()
_DISPATCHERS = "megatron.core.transformer.moe.token_dispatcher"

_counting_tokens = ContextVar("counting_tokens", default=False)


def _ep_inside_tp() -> bool:
    layout = state.layout()
    return layout is not None and layout.ep_inside_tp


def _experts_moved() -> bool:
    layout = state.layout()
    return layout is not None and layout.moves_experts


@PATCHES.wrap(
    f"{_DISPATCHERS}.MoEAlltoAllTokenDispatcher.preprocess",
    reason="Marks the gather of token counts, which it reads as [EP, expert TP].",
    when=_ep_inside_tp,
)
def preprocess(original: Call, *args: Any, **kwargs: Any) -> Any:
    with holding(_counting_tokens, True):
        return original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.core.tensor_parallel.mappings.gather_from_sequence_parallel_region",
    reason="torch sorts a group's ranks, so token counts arrive as [expert TP, EP].",
    when=_counting_tokens.get,
)
def gather_token_counts(original: Call, *args: Any, **kwargs: Any) -> Any:
    _, layout = state.require_layout("--expert-parallel-order")
    counts = original(*args, **kwargs)
    return counts.view(layout.etp, layout.ep, -1).transpose(0, 1).reshape(counts.shape)


@PATCHES.replace(
    f"{_DISPATCHERS}.MoEFlexTokenDispatcher.__init__",
    reason="The flex dispatcher numbers the ranks of its group with expert TP innermost.",
    when=_ep_inside_tp,
)
def refuse_flex(*args: Any, **kwargs: Any) -> None:
    site.check({"moe_token_dispatcher_type": "flex"}, state.layout(), [book.LAYOUT])


@PATCHES.wrap(
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer.__init__",
    reason="Checkpoints name expert optimizer state by group rank, which another order changes.",
    when=_experts_moved,
)
def name_state_by_shard(original: Call, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    expert_groups = [group for desc, group in state.created if "EXPERT_DATA" in (desc or "")]
    if call.arguments["data_parallel_group"] in expert_groups:
        _, layout = state.require_layout("--expert-parallel-order")
        call.arguments["data_parallel_group_idx"] = layout.stock_expert_shard(dist.get_rank())
    original(*call.args, **call.kwargs)
