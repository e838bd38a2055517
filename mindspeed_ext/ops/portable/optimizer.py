"""AdamW through torch's fused kernel, which every device has."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.ops import flat
from mindspeed_ext.ops.transfer import upload


@torch.no_grad()
def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    **hyper: float,
) -> None:
    """Neighbours in memory take one kernel, since an NPU launches one for each tensor."""
    torch._foreach_add_(list(steps), 1)
    counts = torch.stack(list(steps)).tolist()
    calls = defaultdict(list)
    for run in flat.runs(params, exp_avgs, exp_avg_sqs, keys=counts):
        first = params[run[0]]
        row = [flat.take(column, run) for column in (params, grads, exp_avgs, exp_avg_sqs)]
        calls[first.device, first.dtype, counts[run[0]]].append(row)
    for (device, _, count), rows in calls.items():
        _update(list(zip(*rows, strict=True)), upload(count, device, torch.float32), hyper)


def _update(columns: list[tuple[Tensor, ...]], step: Tensor, hyper: dict[str, Any]) -> None:
    # The kernel walks raw memory, so a tensor with other strides goes through a copy.
    params, grads, means, squares = dense = [[x.contiguous() for x in xs] for xs in columns]
    steps = [step] * len(params)
    torch._fused_adamw_(
        params, grads, means, squares, [], steps, amsgrad=False, maximize=False, **hyper
    )
    for tensor, updated in zip(chain(*columns), chain(*dense), strict=True):
        if updated is not tensor:
            tensor.copy_(updated)
