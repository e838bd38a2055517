"""Take one microbatch of text through this rank's model chunk."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.functional import pad

from mindspeed_ext.parity import plain
from mindspeed_ext.parity.job import Job
from mindspeed_ext.parity.model import accepted
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.packing import packed_indices


def this_ranks_part(batch: dict[str, Any]) -> dict[str, Any]:
    """Megatron's own cut of [batch, sequence] tensors for context parallelism."""
    cut, group = utils.get_batch_on_this_cp_rank, parallel_state.get_context_parallel_group()
    return cut(batch, **accepted(cut, cp_group=group, is_hybrid_cp=False, dynamic_cp=False))


def sum_over_sequence(value: torch.Tensor) -> torch.Tensor:
    """The sum of `value` over the ranks that share a sequence, outside autograd."""
    total, group = value.detach().clone(), parallel_state.get_context_parallel_group()
    if group.size() > 1:
        torch.distributed.all_reduce(total, group=group)
    return total


def loss(
    losses: torch.Tensor, counted: torch.Tensor, index: int, reported_rows: int | None = None
) -> tuple[Any, ...]:
    """What Megatron's schedule wants of a loss function: a sum, its token count and a report."""
    totals, counts = (losses.float() * counted).sum(1), counted.sum(1)
    whole = sum_over_sequence(torch.stack([totals, counts]))
    total, count = whole[:, :reported_rows].sum(1).tolist()
    tokens = counts if release.has(changes.LOCAL_TOKEN_COUNTS) else whole[1]
    return totals.sum(), tokens.sum().int(), {"index": index, "loss": total / max(count, 1)}


def masks(job: Job, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Which tokens of the uneven microbatch `index` count in the loss, and which are padding."""
    shape, turn = (job.micro_batch_size, job.seq_length), index // job.concurrent
    random = torch.Generator().manual_seed(turn)
    lengths = torch.randint(
        job.seq_length // 4, job.seq_length + 1, [shape[0], 1], generator=random
    )
    padding = torch.arange(job.seq_length) >= lengths * (turn % 4 != 2)
    counted = (torch.rand(shape, generator=random) < 0.7) & ~padding
    if turn % 4 == 1:
        counted = torch.zeros_like(counted)
        counted[0, 3] = True
    return counted, padding


def document_starts(job: Job, index: int) -> torch.Tensor:
    """Which tokens of microbatch `index` begin a document."""
    quarters = torch.tensor([[1, 1, 0, 1], [1, 0, 0, 1], [1, 0, 1, 1]], dtype=torch.bool)
    starts = torch.zeros(job.micro_batch_size, job.seq_length, dtype=torch.bool)
    turns = torch.arange(job.micro_batch_size) + index // job.concurrent
    starts[:, :: job.seq_length // 4] = quarters[turns % len(quarters)]
    return starts


def _packed(batch: dict[str, Any], starts: torch.Tensor) -> dict[str, Any]:
    """This rank's part of the batch as one row, and the documents' bounds."""
    group, tokens = parallel_state.get_context_parallel_group(), starts.numel()
    bounds = pad(starts.flatten().nonzero()[:, 0], (0, 1), value=tokens).int()
    mine = packed_indices(bounds, tokens, group.size(), group.rank())
    longest = int(bounds.diff().max())
    packing = PackedSeqParams("thd", bounds, bounds, bounds, bounds, longest, longest)
    row = {name: x.reshape(1, tokens)[:, mine] for name, x in batch.items()}
    return row | {"packed_seq_params": packing}


def _inputs(job: Job, text: torch.Tensor, index: int) -> dict[str, Any]:
    def each(mask: torch.Tensor) -> torch.Tensor:
        return mask.repeat(len(text) // job.micro_batch_size, 1).to(text.device)

    positions = torch.arange(job.seq_length, device=text.device).repeat(len(text), 1)
    batch = {
        "tokens": text[:, :-1].contiguous(),
        "labels": text[:, 1:].contiguous(),
        "position_ids": positions,
        "loss_mask": torch.ones(positions.shape, device=text.device),
    }
    if job.uneven:
        counted, padding = map(each, masks(job, index))
        batch["loss_mask"] = counted.float()
        if job.padded:
            batch["padding_mask"] = padding
    if job.documents:
        starts = each(document_starts(job, index))
        batch["position_ids"] = positions - (positions * starts).cummax(1).values
        if job.documents == "packed":
            return _packed(batch, starts)
        batch["attention_mask"] = plain.hidden_keys(starts)
    return this_ranks_part(batch)


def forward(
    job: Job, chunk: Any, text: torch.Tensor, index: int
) -> tuple[torch.Tensor, Callable[..., Any]]:
    """`text` is the global batch from microbatch `index` on, one token longer than the sequence."""
    mine: dict[str, Any] = {"attention_mask": None} | _inputs(job, text, index)

    def reduce(losses: torch.Tensor) -> tuple[Any, ...]:
        losses, counted = (x.reshape(len(text), -1) for x in (losses, mine["loss_mask"]))
        return loss(losses, counted, index, job.micro_batch_size)

    return chunk(mine.pop("tokens"), **mine), reduce
