"""Trade tokens for heads, and back.

Consecutive ranks hold consecutive chunks from both ends of each document. In the order of their
positions, a group's tokens are therefore just what one rank of a shorter ring would hold.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_ext.context_parallel.documents import Documents, positions
from mindspeed_ext.ops.transfer import upload
from mindspeed_ext.process_groups.groups import ContextGroups


@lru_cache(maxsize=16)
def _orders(
    slots: tuple[int, ...], traders: range, size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        order = positions(slots, traders, size).argsort()
        return upload(order, device), upload(order.argsort(), device)


def orders(
    slots: tuple[int, ...], groups: ContextGroups, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The indices that sort the Ulysses group's tokens by position, and those that undo this."""
    first = groups.whole.index - groups.ulysses.index
    return _orders(slots, range(first, first + groups.ulysses.size), groups.whole.size, device)


def _all_to_all(x: Tensor, group: ProcessGroup) -> Tensor:
    received = torch.empty_like(x)
    dist.all_to_all_single(received, x, group=group)
    return received


class _Trade(torch.autograd.Function):
    """Between a share of the rows for each rank, and the rows from all ranks in sorted order."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: ProcessGroup, order: tuple[Tensor, Tensor], inward: bool
    ) -> Tensor:
        ctx.reverse = group, order, not inward
        if inward:
            return _all_to_all(x.contiguous(), group).index_select(0, order[0])
        return _all_to_all(x.index_select(0, order[1]), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Trade.apply(grad, *ctx.reverse), None, None, None


def _trade(x: Tensor, groups: ContextGroups, documents: Documents, inward: bool) -> Tensor:
    order = orders(documents.slots, groups, x.device)
    return _Trade.apply(x, groups.ulysses.group, order, inward)


def to_heads(
    tensors: Sequence[Tensor], groups: ContextGroups, documents: Documents
) -> list[Tensor]:
    """Each [s, b, n, d] as [s x degree, b, n / degree, d], all in one message.

    Key heads that are too few to share out are repeated, no more often than that needs.
    """
    degree, shares = groups.ulysses.size, []
    for x in tensors:
        repeats = lcm(x.shape[2], degree) // x.shape[2]
        x = x.unsqueeze(3).expand(-1, -1, -1, repeats, -1)
        shares.append(x.reshape(*x.shape[:2], degree, -1).movedim(2, 0))
    traded = _trade(torch.cat(shares, 3).flatten(0, 1), groups, documents, True)
    parts = traded.split([share.shape[3] for share in shares], 2)
    return [part.unflatten(2, (-1, x.shape[3])) for part, x in zip(parts, tensors, strict=True)]


def to_tokens(x: Tensor, groups: ContextGroups, documents: Documents) -> Tensor:
    """The inverse of `to_heads`, for one tensor."""
    shares = _trade(x, groups, documents, False).unflatten(0, (groups.ulysses.size, -1))
    return shares.movedim(0, 2).flatten(2, 3)
