"""Cross entropy over a vocabulary that is split between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops.portable.precision import LOG2_E

# Logits are widened to fp32 a run of rows at a time. On a CPU a run fits a thread's cache.
_CPU_CHUNK_ELEMENTS = 1 << 16
_DEVICE_CHUNK_ELEMENTS = 1 << 26


def _exp_below(logits: Tensor, peak: Tensor, out: Tensor | None = None) -> Tensor:
    """`exp(logits - peak)` in fp32. On a CPU, base 2 is the cheaper way there."""
    below = torch.sub(logits, peak, out=out)
    return below.mul_(LOG2_E).exp2_() if logits.is_cpu else below.exp_()


def _row_chunks(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Matching runs of rows of `tensors`, of which the first is the logits."""
    on_cpu = tensors[0].is_cpu
    elements = _CPU_CHUNK_ELEMENTS * torch.get_num_threads() if on_cpu else _DEVICE_CHUNK_ELEMENTS
    rows = max(elements // tensors[0].shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class _CrossEntropy(torch.autograd.Function):
    """Keeps one tensor of the logits' size and dtype, and a few numbers a token.

    For fp32 that is the exponentials. Half-precision logits are kept themselves, and the backward
    pass recomputes the exponentials from them.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, group: dist.ProcessGroup | None, smoothing: float
    ) -> Tensor:
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        width = logits.shape[1]
        peak = logits.amax(dim=1, keepdim=True).float()
        if ranks > 1:
            dist.all_reduce(peak, dist.ReduceOp.MAX, group)

        column = target[:, None] - rank * width
        owned = (column >= 0) & (column < width)
        column = column * owned
        sums = peak.new_empty(3 if smoothing else 2, *peak.shape)
        ctx.keeps_exps = logits.dtype == torch.float32
        kept = torch.empty_like(logits) if ctx.keeps_exps else logits
        for rows, row_peak, total, out in _row_chunks(logits, peak, sums[0], kept):
            exps = _exp_below(rows, row_peak, out if ctx.keeps_exps else None)
            torch.sum(exps, dim=1, keepdim=True, out=total)
        picked = logits.gather(1, column)
        sums[1] = torch.where(owned, picked - peak, 0.0)
        if smoothing:
            sums[2] = logits.mean(dim=1, keepdim=True, dtype=torch.float32) - peak
        if ranks > 1:
            dist.all_reduce(sums, group=group)

        vocab = width * ranks
        spread = smoothing * vocab / (vocab - 1) if smoothing else 0.0
        ctx.on_target, ctx.on_each = 1 - spread, spread / vocab
        ctx.save_for_backward(kept, picked, peak, sums[0], column, owned)
        loss = sums[0].log() - ctx.on_target * sums[1]
        return loss - spread / ranks * sums[2] if smoothing else loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        kept, picked, peak, total, column, owned = ctx.saved_tensors
        # As in Megatron, the exponentials become the gradient. Autograd refuses a second pass.
        result = kept.detach() if ctx.keeps_exps else torch.empty_like(kept)
        chunks = _row_chunks(kept, peak, grad / total, grad, result)
        for rows, row_peak, factor, row_grad, out in chunks:
            exps = out if ctx.keeps_exps else _exp_below(rows, row_peak)
            if ctx.on_each:
                torch.addcmul(row_grad * -ctx.on_each, exps, factor, out=out)
            else:
                torch.mul(exps, factor, out=out)
        # The target's entry is a difference of close numbers, so it is formed in fp32.
        at_target = _exp_below(picked, peak) / total - ctx.on_each
        at_target = (at_target - ctx.on_target * owned) * grad
        return result.scatter_(1, column, at_target.to(result.dtype)), None, None, None


def cross_entropy(
    logits: Tensor, target: Tensor, group: dist.ProcessGroup | None, smoothing: float
) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return _CrossEntropy.apply(rows, target.reshape(-1), group, smoothing).view(target.shape)
