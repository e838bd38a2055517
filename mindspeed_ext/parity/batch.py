"""Take one microbatch of text through this rank's model chunk."""

from collections.abc import Callable
from typing import Any

import torch

from mindspeed_ext.parity.job import Job


def forward(
    job: Job, chunk: Any, text: torch.Tensor, index: int
) -> tuple[torch.Tensor, Callable[..., Any]]:
    """`text` is microbatch `index` of the global batch: token ids, one longer than the sequence."""
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(job.seq_length, device=text.device).expand_as(tokens)

    def reduce(losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
        loss = losses.float().mean()
        return loss, {"index": index, "loss": loss.item()}

    return chunk(tokens, positions, None, labels=labels), reduce
