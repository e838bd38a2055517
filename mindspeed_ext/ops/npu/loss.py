"""Cross entropy over a vocabulary that may be split between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.npu.limits import fusable

_MAX_ROWS = 200_000
# A chunk takes eight bytes a logit, so a quarter of them takes no more than their bf16 gradient.
_CHUNKS = 4
# In fp16, most of a large vocabulary's softmax would underflow before the loss scale reached it.
_DTYPES = (torch.bfloat16, torch.float32)


def _local_losses(logits: Tensor, column: Tensor) -> Tensor:
    """In fp32, as if this were all the vocabulary. The operator's loss has its input's dtype."""
    rows = min(-(-len(logits) // _CHUNKS), _MAX_ROWS)
    chunks = zip(logits.split(rows), column.split(rows), strict=True)
    loss = torch.ops.npu.npu_cross_entropy_loss
    return torch.cat([loss(chunk.float(), at, reduction="none")[0] for chunk, at in chunks])


class _CrossEntropy(torch.autograd.Function):
    """Keeps the logits and a few numbers a token, and never waits for the device."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, group: dist.ProcessGroup | None
    ) -> Tensor:
        width = logits.shape[1]
        if group is not None:
            target = target - group.rank() * width
        # A target that lies elsewhere is stood in for by the largest logit here.
        owned = target == target.clamp(0, width - 1)
        column = torch.where(owned, target, logits.argmax(1))
        loss = local = _local_losses(logits, column)
        if group is not None:
            picked = logits.gather(1, column[:, None]).squeeze(1).float()
            mine = torch.stack((local + picked, picked, owned.float()))
            everyone = mine.new_empty(group.size(), *mine.shape)
            dist.all_gather_into_tensor(everyone.flatten(0, 1), mine, group)
            lses, picks, owns = everyone.unbind(1)
            lse = lses.logsumexp(0)
            loss = lse - torch.where(owns.any(0), (picks * owns).sum(0), picks.amax(0))
        #: The log of this rank's share of the probability.
        log_share = None if group is None else mine[0] - lse
        ctx.save_for_backward(logits, column, owned, local.neg().exp_(), log_share)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, column, owned, target_prob, log_share = ctx.saved_tensors
        factor = grad if log_share is None else grad * log_share.exp()
        result = logits.softmax(1).mul_(factor[:, None])
        # The target's entry is a difference of close numbers, so it is formed in fp32.
        at_target = (factor * target_prob).sub_(grad * owned)
        return result.scatter_(1, column[:, None], at_target[:, None].to(result.dtype)), None, None


def cross_entropy(
    logits: Tensor, target: Tensor, group: dist.ProcessGroup | None, smoothing: float
) -> Tensor:
    if smoothing or not fusable(logits, dtypes=_DTYPES):
        return portable.cross_entropy(logits, target, group, smoothing)
    split = group if group is not None and group.size() > 1 else None
    rows = logits.reshape(-1, logits.shape[-1])
    return _CrossEntropy.apply(rows, target.reshape(-1).long(), split).view(target.shape)
