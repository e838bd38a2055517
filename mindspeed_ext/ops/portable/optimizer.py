"""AdamW through torch's fused kernel, which passes over each tensor once."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor


@torch.no_grad()
def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    torch._foreach_add_(list(steps), 1)
    rows = list(zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True))
    for device, dtype in {(param.device, param.dtype) for param in params}:
        alike = [row for row in rows if (row[0].device, row[0].dtype) == (device, dtype)]
        *columns, counters = zip(*alike, strict=True)
        # The kernel walks raw memory, so a tensor with other strides goes through a copy.
        dense = [[tensor.contiguous() for tensor in column] for column in columns]
        torch._fused_adamw_(
            dense[0],
            dense[1],
            dense[2],
            dense[3],
            [],
            torch.stack(counters).to(device, torch.float32).unbind(),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
        for tensor, updated in zip(chain(*columns), chain(*dense), strict=True):
            if updated is not tensor:
                tensor.copy_(updated)
