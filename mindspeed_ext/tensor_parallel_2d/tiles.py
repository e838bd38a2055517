"""Move an activation between whole copies and tiles, and from one tiling to another."""

from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_ext.process_groups.groups import GroupInfo
from mindspeed_ext.tensor_parallel_2d.transfers import all_gather_async


class Tiling(NamedTuple):
    """One tile for each rank of a group."""

    rows: int
    columns: int
    #: Whether neighbouring ranks hold neighbouring rows, rather than columns.
    rows_first: bool = True

    def tile(self, index: int, shape: tuple[int, ...]) -> tuple[range, range]:
        """The rows and columns that rank `index` holds of a tensor of `shape`."""
        row, column = index % self.rows, index // self.rows
        if not self.rows_first:
            row, column = divmod(index, self.columns)
        height, width = shape[0] // self.rows, shape[-1] // self.columns
        return range(row * height, (row + 1) * height), range(column * width, (column + 1) * width)

    def whole_shape(self, tile: Tensor) -> tuple[int, ...]:
        return len(tile) * self.rows, *tile.shape[1:-1], tile.shape[-1] * self.columns


def move(x: Tensor, comm: GroupInfo, source: Tiling | None, target: Tiling | None) -> Tensor:
    """None stands for a whole copy on every rank, whose gradient is whole on every rank too."""
    return _Move.apply(x, comm, source, target)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: GroupInfo, source: Any, target: Any) -> Tensor:
        ctx.way_back = comm, target, source
        return _moved(x, comm, source, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _moved(grad, *ctx.way_back), None, None, None


def _moved(x: Tensor, comm: GroupInfo, source: Any, target: Any) -> Tensor:
    if source is None:
        return _part(x, target.tile(comm.index, x.shape)).clone(
            memory_format=torch.contiguous_format
        )
    shape = source.whole_shape(x)
    if target is not None:
        return _exchange(x, comm, source, target, shape)
    whole = x.new_empty(shape)
    for index, tile in enumerate(all_gather_async(x, comm)().chunk(comm.size)):
        _part(whole, source.tile(index, shape)).copy_(tile)
    return whole


def _part(x: Tensor, wanted: tuple[range, range], held: tuple[range, ...] | None = None) -> Tensor:
    """What `x`, which is the tile `held` or else whole, has of `wanted`. It may be empty."""
    starts = (span.start for span in held) if held else (0, 0)
    rows, columns = (
        slice(max(span.start - start, 0), max(span.stop - start, 0))
        for span, start in zip(wanted, starts, strict=True)
    )
    return x[rows, ..., columns]


def _exchange(x: Tensor, comm: GroupInfo, source: Tiling, target: Tiling, shape: Any) -> Tensor:
    held, wanted = source.tile(comm.index, shape), target.tile(comm.index, shape)
    out = x.new_empty(len(wanted[0]), *shape[1:-1], len(wanted[1]))
    going = [_part(x, target.tile(index, shape), held) for index in range(comm.size)]
    coming = [_part(out, source.tile(index, shape), wanted) for index in range(comm.size)]
    sent_sizes, sizes = ([prod(part.shape) for part in parts] for parts in (going, coming))
    sent, received = torch.cat([part.reshape(-1) for part in going]), x.new_empty(out.numel())
    dist.all_to_all_single(received, sent, sizes, sent_sizes, comm.group)
    for part, flat in zip(coming, received.split(sizes), strict=True):
        part.copy_(flat.view(part.shape))
    return out
