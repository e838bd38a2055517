"""Cutting packed batches among the ranks of a sequence, and averaging their losses."""

from types import SimpleNamespace
from typing import Any

import torch

from mindspeed_ext.device import usable
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.attention import is_local
from mindspeed_ext.patches.packing import packed_indices
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_UNCUT = ("attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen")


def _cut_packed(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import parallel_state

    given = bind(original, args, kwargs).arguments
    size = given["cp_size"] or parallel_state.get_context_parallel_world_size()
    rank = given["cp_rank"]
    # The entry script leaves a batch dimension on the lengths, which unfused RoPE cannot read.
    given["cu_seqlens"] = given["cu_seqlens"].flatten()
    batch, packing = original(**{**given, "cp_size": 1, "cp_rank": 0})
    if size > 1:
        rank = parallel_state.get_context_parallel_rank() if rank is None else rank
        padded = given["cu_seqlens" if given["cu_seqlens_padded"] is None else "cu_seqlens_padded"]
        for name, data in batch.items():
            if name not in _UNCUT and data is not None:
                batch[name] = data[:, packed_indices(padded, data.shape[1], size, rank)]
    return batch, packing


if not usable("transformer_engine"):
    _REASON = "Only Transformer Engine cuts a packed batch for context parallelism."
    _INDICES = SimpleNamespace(thd_get_partitioned_indices=packed_indices)
    PATCHES.wrap(
        "megatron.core.utils.get_thd_batch_on_this_cp_rank",
        reason=_REASON,
        since=changes.PACKED_BATCHES,
        until=changes.UNIFIED_CP_BATCH,
    )(_cut_packed)
    PATCHES.replace(
        "megatron.core.utils.tex", reason=_REASON, since=changes.UNIFIED_CP_BATCH, aliases=False
    )(_INDICES)


@PATCHES.wrap(
    "megatron.core.pipeline_parallel.schedules.forward_step_calc_loss",
    reason="Each rank divides by its own token count, which a loss mask makes unequal.",
    since="0.16",
)
def one_mean_a_microbatch(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import parallel_state

    call = bind(original, args, kwargs)
    config, loss_func = call.arguments["config"], call.arguments["loss_func"]
    averages = loss_func and not (
        config.calculate_per_token_loss or call.arguments["collect_non_loss_data"]
    )
    if config.context_parallel_size == 1 or not averages or not is_local(config):
        return original(*args, **kwargs)

    def weighted(output: Any) -> Any:
        outputs = loss_func(output)
        if len(outputs) != 3:
            return outputs
        loss, tokens, report = outputs
        group, total = parallel_state.get_context_parallel_group(), tokens.clone()
        torch.distributed.all_reduce(total, group=group)
        return loss * (tokens.clamp(min=1) * group.size() / total.clamp(min=1)), tokens, report

    call.arguments["loss_func"] = weighted
    return original(*call.args, **call.kwargs)
