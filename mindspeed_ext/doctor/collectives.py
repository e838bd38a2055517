"""Run each collective that Megatron uses, and compare with what arithmetic says it gives."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _coalescing_manager

from mindspeed_ext import device
from mindspeed_ext.doctor.findings import Finding, describe

#: What the collective gave, and what it should.
Pair = tuple[Tensor, Tensor]


class World:
    """A new group, and a table that every rank knows: rank r contributes row r."""

    def __init__(self) -> None:
        self.group = dist.new_group()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.table = torch.arange(1.0, 4 * self.size**2 + 1).view(self.size, -1)

    def mine(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.table[self.rank].to(device.current().name, dtype, copy=True)

    def empty(self, *shape: int) -> Tensor:
        return torch.full(shape, -1.0, device=device.current().name)


def _all_reduce(op: str, fn: Callable[..., Tensor], dtype: torch.dtype, w: World) -> Pair:
    tensor = w.mine(dtype)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op), w.group)
    return tensor, fn(w.table, dim=0).to(dtype)


def _all_reduce_time(w: World) -> Pair:
    times = 1.8e9 + w.table[:, 0].double()
    tensor = torch.tensor([times[w.rank].item()], dtype=torch.float64, device=device.current().name)
    dist.all_reduce(tensor, dist.ReduceOp.MIN, w.group)
    return tensor, times[:1]


def _broadcast(w: World) -> Pair:
    tensor = w.mine(torch.int64)
    dist.broadcast(tensor, w.size - 1, w.group)
    return tensor, w.table[-1].long()


def _all_gather_into_tensor(w: World) -> Pair:
    out = w.empty(w.table.numel())
    dist.all_gather_into_tensor(out, w.mine(), w.group)
    return out, w.table.flatten()


def _reduce_scatter_tensor(w: World) -> Pair:
    out = w.empty(4)
    dist.reduce_scatter_tensor(out, w.mine(), group=w.group)
    return out, w.table.sum(0).chunk(w.size)[w.rank]


def _coalesced(w: World) -> Pair:
    """As the distributed optimizer does it: in place, asynchronously, several buffers at once."""
    buffers = [w.mine(), w.mine() * 2]
    for gather in (False, True):
        with _coalescing_manager(w.group, async_ops=True) as manager:
            for buffer in buffers:
                shard = buffer.chunk(w.size)[w.rank]
                if gather:
                    dist.all_gather_into_tensor(buffer, shard, group=w.group, async_op=True)
                else:
                    dist.reduce_scatter_tensor(shard, buffer, group=w.group, async_op=True)
        manager.wait()
    return torch.stack(buffers), torch.stack([w.table.sum(0), w.table.sum(0) * 2])


def _all_gather_uneven(w: World) -> Pair:
    parts = [w.empty(rank + 1) for rank in range(w.size)]
    dist.all_gather(parts, w.mine()[: w.rank + 1], w.group)
    return torch.cat(parts), torch.cat([row[: rank + 1] for rank, row in enumerate(w.table)])


def _reduce_scatter_uneven(w: World) -> Pair:
    out, sizes = w.empty(w.rank + 1), [rank + 1 for rank in range(w.size)]
    dist.reduce_scatter(out, list(w.mine()[: sum(sizes)].split(sizes)), group=w.group)
    return out, w.table.sum(0)[: sum(sizes)].split(sizes)[w.rank]


def _all_to_all_uneven(w: World) -> Pair:
    sent, received = [rank + 1 for rank in range(w.size)], [w.rank + 1] * w.size
    out = w.empty(sum(received))
    dist.all_to_all_single(out, w.mine()[: sum(sent)], received, sent, w.group)
    return out, w.table[:, : sum(sent)].split(sent, dim=1)[w.rank].flatten()


def _gather(w: World) -> Pair:
    parts = [w.empty(w.table.shape[1]) for _ in range(w.size)] if w.rank == 0 else None
    tensor = w.mine()
    dist.gather(tensor, parts, 0, w.group)
    return (torch.stack(parts), w.table) if parts else (tensor, w.table[w.rank])


def _all_gather_object(w: World) -> Pair:
    rows = [None] * w.size
    dist.all_gather_object(rows, w.table[w.rank].tolist(), w.group)
    return torch.tensor(rows), w.table


def _exchange(batched: bool, w: World) -> Pair:
    out, peer = w.empty(w.table.shape[1]), 1 - w.rank
    calls = [(dist.isend, w.mine()), (dist.irecv, out)][:: 1 if w.rank == 0 else -1]
    works: list[Any]
    if batched:
        works = dist.batch_isend_irecv([dist.P2POp(fn, t, peer, w.group) for fn, t in calls])
    else:
        works = [fn(tensor, peer, w.group) for fn, tensor in calls]
    for work in works:
        work.wait()
    return out, w.table[peer]


_COLLECTIVES: dict[str, Callable[[World], Pair]] = {
    "all_reduce, sum": partial(_all_reduce, "SUM", torch.sum, torch.float32),
    "all_reduce, sum, bfloat16": partial(_all_reduce, "SUM", torch.sum, torch.bfloat16),
    "all_reduce, average": partial(_all_reduce, "AVG", torch.mean, torch.float32),
    "all_reduce, max, int64": partial(_all_reduce, "MAX", torch.amax, torch.int64),
    "all_reduce, min, float64": _all_reduce_time,
    "broadcast": _broadcast,
    "all_gather_into_tensor": _all_gather_into_tensor,
    "reduce_scatter_tensor": _reduce_scatter_tensor,
    "coalesced reduce-scatter, all-gather": _coalesced,
    "all_gather, uneven": _all_gather_uneven,
    "reduce_scatter, uneven": _reduce_scatter_uneven,
    "all_to_all_single, uneven": _all_to_all_uneven,
    "gather": _gather,
    "all_gather_object": _all_gather_object,
}
_POINT_TO_POINT: dict[str, Callable[[World], Pair]] = {
    "isend, irecv": partial(_exchange, False),
    "batch_isend_irecv": partial(_exchange, True),
}


def _judge(name: str, case: Callable[[World], Pair], world: World) -> Finding:
    try:
        got, expected = (tensor.cpu().tolist() for tensor in case(world))
        dist.barrier(world.group)
    except Exception as error:
        return Finding("problem", name, describe(error))
    if got != expected:
        return Finding("problem", name, f"rank {world.rank} got {got}, not {expected}")
    return Finding("ok", name, "exact on two ranks" if world.size == 2 else "exact on one rank")


def check() -> Iterator[Finding]:
    """Run on every rank of a world of one or two."""
    world = World()
    for name, case in (_COLLECTIVES | (_POINT_TO_POINT if world.size == 2 else {})).items():
        yield _judge(name, case, world)
    if world.size == 1:
        yield Finding("warning", "send and receive", "not run: needs two devices")
