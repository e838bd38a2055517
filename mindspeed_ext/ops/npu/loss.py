"""Cross entropy. torch_npu's operator needs the whole vocabulary on one rank."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.npu.limits import fusable

_MAX_TOKENS = 200_000


def _fits(logits: Tensor, target: Tensor) -> bool:
    if not fusable(logits) or target.numel() > _MAX_TOKENS:
        return False
    return bool(((target >= 0) & (target < logits.shape[-1])).all())


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    split = group is not None and group.size() > 1
    if split or label_smoothing or not _fits(logits, target):
        return portable.cross_entropy(logits, target, group=group, label_smoothing=label_smoothing)
    # The loss comes back in the dtype of the logits.
    rows = logits.reshape(-1, logits.shape[-1]).float()
    losses = torch.ops.npu.npu_cross_entropy_loss(rows, target.reshape(-1).long(), reduction="none")
    return losses[0].view(target.shape)
