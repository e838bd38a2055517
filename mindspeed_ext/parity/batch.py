"""Take one microbatch of text through this rank's model chunk."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, utils

from mindspeed_ext.parity.job import Job
from mindspeed_ext.parity.model import accepted
from mindspeed_ext.patches import release


def this_ranks_part(batch: dict[str, Any]) -> dict[str, Any]:
    """Megatron's own cut of [batch, sequence] tensors for context parallelism."""
    cut, group = utils.get_batch_on_this_cp_rank, parallel_state.get_context_parallel_group()
    return cut(batch, **accepted(cut, cp_group=group, is_hybrid_cp=False, dynamic_cp=False))


def _sum_over_sequence(value: torch.Tensor) -> torch.Tensor:
    """The sum of `value` over the ranks that share a sequence, outside autograd."""
    total, group = value.detach().clone(), parallel_state.get_context_parallel_group()
    if group.size() > 1:
        torch.distributed.all_reduce(total, group=group)
    return total


def loss(losses: torch.Tensor, counted: torch.Tensor, index: int) -> tuple[Any, ...]:
    """What Megatron's schedule wants of a loss function: a sum, its token count and a report."""
    total, count = (losses.float() * counted).sum(), counted.sum().int()
    whole = _sum_over_sequence(torch.stack([total, count]))
    report = {"index": index, "loss": (whole[0] / whole[1]).item()}
    # Until 0.13, every rank of a sequence gives the count of them all.
    return total, count if release.at_least("0.13") else whole[1].int(), report


def forward(
    job: Job, chunk: Any, text: torch.Tensor, index: int
) -> tuple[torch.Tensor, Callable[..., Any]]:
    """`text` is microbatch `index` of the global batch: token ids, one longer than the sequence."""
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(job.seq_length, device=text.device).repeat(len(text), 1)
    mine = this_ranks_part({"tokens": tokens, "labels": labels, "position_ids": positions})

    def reduce(losses: torch.Tensor) -> tuple[Any, ...]:
        return loss(losses, torch.ones_like(losses, dtype=torch.bool), index)

    return chunk(mine["tokens"], mine["position_ids"], None, labels=mine["labels"]), reduce
