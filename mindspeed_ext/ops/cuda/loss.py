"""Cross entropy over a vocabulary that may be split between ranks, with no fp32 copy of it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.cuda import compiled


@compiled.kernel
def _statistics(logits: Tensor, column: Tensor) -> Tensor:
    """Of each row: the largest logit, the sum of exponentials below it, and the target's."""
    wide, width = logits.float(), logits.shape[1]
    peak = wide.amax(1).clamp(min=torch.finfo(wide.dtype).min)  # A slice may be all -inf.
    picked = wide.gather(1, column.clamp(0, width - 1)[:, None])[:, 0]
    picked = torch.where((column >= 0) & (column < width), picked, torch.inf)
    return torch.stack([peak, (wide - peak[:, None]).exp().sum(1), picked])


@compiled.kernel
def _gradient(logits: Tensor, column: Tensor, peak: Tensor, total: Tensor, grad: Tensor) -> Tensor:
    probs = (logits.float() - peak[:, None]).exp() / total[:, None]
    at_target = torch.arange(logits.shape[1], device=logits.device) == column[:, None]
    return ((probs - at_target.float()) * grad[:, None]).to(logits.dtype)


class _CrossEntropy(torch.autograd.Function):
    """Keeps the logits and three numbers a token."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, group: dist.ProcessGroup | None
    ) -> Tensor:
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        column = target - rank * logits.shape[1]
        everyone = mine = _statistics(logits, column)
        if ranks > 1:
            everyone = mine.new_empty(ranks * len(mine), len(logits))
            dist.all_gather_into_tensor(everyone, mine, group)
        peaks, totals, picks = everyone.unflatten(0, (ranks, -1)).unbind(1)
        peak = peaks.amax(0)
        total = (totals * (peaks - peak).exp_()).sum(0)
        ctx.save_for_backward(logits, column, peak, total)
        # A rank without the target picks infinity, so a target that none has counts as the peak.
        return total.log() + (peak - picks.amin(0)).clamp_(min=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gradient(*ctx.saved_tensors, grad.contiguous()), None, None


def cross_entropy(
    logits: Tensor, target: Tensor, group: dist.ProcessGroup | None, smoothing: float
) -> Tensor:
    if smoothing or not compiled.pays(logits):
        return portable.cross_entropy(logits, target, group, smoothing)
    rows = logits.reshape(-1, logits.shape[-1])
    return _CrossEntropy.apply(rows, target.reshape(-1), group).view(target.shape)
