"""Gathers and sums along the first dimension, whole or overlapped with a computation."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mindspeed_ext.process_groups.groups import GroupInfo

#: Waits for a transfer, and returns what arrived.
Pending = Callable[[], Tensor]
#: Maps rows to as many rows, which it writes to its second argument if that is not None.
RowMap = Callable[[Tensor, Tensor | None], Tensor]


def _pending(works: list[Any], result: Tensor, *sent: Tensor) -> Pending:
    """It keeps what is being sent alive."""

    def wait(_kept: tuple[Tensor, ...] = sent) -> Tensor:
        for work in works:
            work.wait()
        return result

    return wait


def all_gather_async(x: Tensor, comm: GroupInfo) -> Pending:
    if comm.size == 1:
        return lambda: x
    x, whole = x.contiguous(), x.new_empty(len(x) * comm.size, *x.shape[1:])
    return _pending([dist.all_gather_into_tensor(whole, x, comm.group, async_op=True)], whole, x)


def reduce_scatter_async(x: Tensor, comm: GroupInfo) -> Pending:
    """This rank's rows of the sum over `comm`."""
    if comm.size == 1:
        return lambda: x
    own = x.new_empty(len(x) // comm.size, *x.shape[1:])
    work = dist.reduce_scatter_tensor(own, x, group=comm.group, async_op=True)
    return _pending([work], own, x)


def _start_hop(
    sent: Tensor, received: Tensor, comm: GroupInfo, group: dist.ProcessGroup
) -> Pending:
    """Send to the next rank of the ring, and receive from the previous one."""
    operations = [
        dist.P2POp(dist.isend, sent, comm.peer(1), group),
        dist.P2POp(dist.irecv, received, comm.peer(-1), group),
    ]
    return _pending(dist.batch_isend_irecv(operations), received, sent)


def map_while_gathering(
    x: Tensor, comm: GroupInfo, fn: RowMap, width: int
) -> tuple[Tensor, Tensor]:
    """The gathered `x`, and `fn` of it: each shard is mapped while the next one arrives."""
    shards = x.new_empty(comm.size, *x.shape)
    results = x.new_empty(comm.size, *x.shape[:-1], width)
    shards[comm.index] = x
    for step in range(comm.size):
        at, last = (comm.index - step) % comm.size, step == comm.size - 1
        arrival = None if last else _start_hop(shards[at], shards[at - 1], comm, comm.overlap_group)
        fn(shards[at], results[at])
        if arrival:
            arrival()
    return shards.flatten(0, 1), results.flatten(0, 1)


def sum_while_mapping(x: Tensor, comm: GroupInfo, fn: RowMap) -> Tensor:
    """This rank's rows of the sum of `fn(x)`: each part is mapped while the last one travels."""
    parts = x.chunk(comm.size)
    total = fn(parts[comm.index - 1], None)
    for step in range(2, comm.size + 1):
        arrival = _start_hop(total, total.new_empty(total.shape), comm, comm.group)
        total = fn(parts[comm.index - step], None).add_(arrival())
    return total
