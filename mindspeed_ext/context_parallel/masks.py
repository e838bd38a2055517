"""An explicit mask, arranged once for all the layers that receive it."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_ext.context_parallel import ulysses
from mindspeed_ext.context_parallel.documents import positions
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.groups import ContextGroups


class MaskSpec(NamedTuple):
    """What this rank's queries do not see."""

    #: The keys after them.
    causal: bool
    #: And these. From `arrange`.
    mask: Tensor | None = None


def arrange(mask: Tensor, groups: ContextGroups, queries: int, keys: int) -> MaskSpec:
    """For a rank that holds that many queries and keys. Every rank of a Ulysses group calls it.

    `mask` is True where hidden. It has a column for each key of the whole sequence, and a row for
    each of this rank's queries, a row for each query of the sequence, or one row.
    """
    mask, ring, size = mask[(None,) * (4 - mask.dim())], groups.ring, groups.whole.size
    if mask.shape[3] != keys * size or mask.shape[2] not in (1, queries, queries * size):
        raise ConfigError(
            f"with CP {size}, an attention mask needs all {keys} x {size} = {keys * size} keys, "
            f"and 1, {queries} or {queries * size} rows; got {list(mask.shape)}"
        )
    own = range(ring.index, ring.index + 1)
    rows = positions((queries * size,), own, ring.size).to(mask.device)
    columns = positions((keys * size,), range(ring.size), ring.size).to(mask.device)
    if mask.shape[2] == queries * size:
        mask = mask.index_select(2, rows)
    elif mask.shape[2] == queries and groups.ulysses.size > 1:
        mask = _gather_rows(mask, groups)
    mask = mask.index_select(3, columns).expand(-1, -1, len(rows), -1)
    if queries != keys:
        return MaskSpec(False, mask)
    later = columns > rows[:, None]
    if (later & ~mask).any():
        return MaskSpec(False, mask)
    return MaskSpec(True, mask if (mask & ~later).any() else None)


def _gather_rows(mask: Tensor, groups: ContextGroups) -> Tensor:
    mine = mask.movedim(2, 0).contiguous().view(torch.uint8)
    rows = mine.new_empty(len(mine) * groups.ulysses.size, *mine.shape[1:])
    dist.all_gather_into_tensor(rows, mine, group=groups.ulysses.group)
    order, _ = ulysses.orders((len(mine) * groups.whole.size,), groups, mask.device)
    return rows.index_select(0, order).view(torch.bool).movedim(0, 2)
