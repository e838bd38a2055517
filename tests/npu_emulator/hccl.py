"""HCCL's C API over gloo, with the rules that its manual gives for Atlas A2 on CANN 8.

A collective ends before it returns. A send ends only when its receive has been posted. A peer that
is lost raises no error: its partners wait, until HCCL_EXEC_TIMEOUT.
"""

import ctypes
import datetime
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from tests.npu_emulator import counts, demand, memory, streams

_TYPES = "int8 int16 int32 float16 float32 int64 uint64 uint8 uint16 uint32 float64 bfloat16"
_DTYPES = [getattr(torch, name) for name in _TYPES.split()]  # by HcclDataType
_REDUCTIONS = (torch.sum, torch.prod, torch.amax, torch.amin)  # by HcclReduceOp
_REDUCIBLE = {*_DTYPES[:6], torch.bfloat16}
_CALLS = "AllReduce Reduce ReduceScatter Broadcast AllGather Scatter AlltoAll AlltoAllV".split()  # noqa: SIM905
_SENDS, _ALL_TO_ALL = 0, 1  # gloo's tags


@dataclass
class _Communicator:
    size: int
    rank: int
    gloo: dist.ProcessGroupGloo | None

    def gather(self, mine):
        data = mine.view(torch.uint8).clone()
        parts = [data.clone() for _ in range(self.size)]
        if self.size > 1 and len(data):
            options = dist.distributed_c10d.AllgatherOptions()
            options.timeout = _timeout("HCCL_EXEC_TIMEOUT", 1836)
            _wait(lambda: [self.gloo.allgather([parts], [data], options)])
        return torch.stack(parts).view(mine.dtype)

    def exchange(self, items, tag):
        """`items` are (whether to send, data, peer). None of them waits for another."""
        with ThreadPoolExecutor(len(items) or 1) as pool:
            list(pool.map(lambda item: self._move(*item, tag), items))

    def _move(self, sends, data, peer, tag):
        post, size = self.gloo.send if sends else self.gloo.recv, torch.tensor([data.nbytes])
        _wait(lambda: [post([size], peer, tag)])
        demand(size == data.nbytes, f"rank {peer} sends {int(size)} bytes, not {data.nbytes}")
        if len(data):
            _wait(lambda: [post([data.view(torch.uint8)], peer, tag)])


_communicators = []


def _timeout(variable, default):
    return datetime.timedelta(seconds=int(os.environ.get(variable, default)) or 2**31)


def _wait(start):
    limit, began = _timeout("HCCL_EXEC_TIMEOUT", 1836), time.monotonic()
    try:
        for work in start():
            work.wait(limit)
    except RuntimeError as error:
        time.sleep(max(began + limit.total_seconds() - time.monotonic(), 0))
        raise TimeoutError(f"a peer did not answer within HCCL_EXEC_TIMEOUT, {limit}") from error


def _int(argument):
    return argument & 0xFFFFFFFF


def _buffer(address, size, dtype):
    dtype = _DTYPES[_int(dtype)]
    demand(address % dtype.itemsize == 0, "HCCL's buffers are aligned to their dtype")
    return memory.at(address, size, dtype)


def _count(name, comm, size):
    if comm.size > 1:
        counts.add("HCCL calls", name)
        counts.add("HCCL bytes", name, size)


def _begin(name, handle, stream, size, *alike):
    """Count a collective, and check that every rank has made the same one."""
    comm = _communicators[handle - 1]
    _count(name, comm, size)
    streams.drain(stream)
    header = [_CALLS.index(name), *alike, 0, 0, 0][:5]
    calls = [(_CALLS[n], *rest) for n, *rest in comm.gather(torch.tensor(header)).tolist()]
    demand(len(set(calls)) == 1, f"ranks differ in (call, count, dtype, op, root): {calls}")
    return comm


def _collect(name, handle, stream, mine, op=0, root=0):
    alike = len(mine), _DTYPES.index(mine.dtype), _int(op), _int(root)
    comm = _begin(name, handle, stream, mine.nbytes, *alike)
    return comm.rank, comm.gather(mine)


def _reduce(name, handle, stream, mine, op, root=0):
    reduction = _REDUCTIONS[_int(op)]
    demand(mine.dtype in _REDUCIBLE, f"HCCL cannot reduce {mine.dtype}")
    small = mine.dtype in (torch.int16, torch.bfloat16)
    demand(not (small and reduction is torch.prod), f"HCCL has no product of {mine.dtype}")
    rank, parts = _collect(name, handle, stream, mine, op, root)
    return rank, reduction(parts, 0)


def _size(handle):
    return _communicators[handle - 1].size


def HcclGetRootInfo(info, *_):
    ctypes.memmove(info, uuid.uuid4().hex.encode(), 32)


def HcclCommInitRootInfoConfig(size, info, rank, config, handle, *_):
    size, rank, gloo = _int(size), _int(rank), None
    limit = _timeout("HCCL_CONNECT_TIMEOUT", 120)
    demand(120 <= limit.total_seconds() <= 7200, "HCCL_CONNECT_TIMEOUT lies in [120, 7200]")
    if size > 1:
        path = os.path.join(os.environ["NPU_EMULATOR_FOLDER"], ctypes.string_at(info, 32).decode())
        store = dist.FileStore(path, -1)
        store.set_timeout(limit)
        gloo = dist.ProcessGroupGloo(store, rank, size, limit)
    _communicators.append(_Communicator(size, rank, gloo))
    ctypes.c_long.from_address(handle).value = len(_communicators)


def HcclAllReduce(source, target, n, dtype, op, comm, stream, *_):
    _, total = _reduce("AllReduce", comm, stream, _buffer(source, n, dtype), op)
    _buffer(target, n, dtype).copy_(total)


def HcclReduce(source, target, n, dtype, op, root, comm, stream, *_):
    rank, total = _reduce("Reduce", comm, stream, _buffer(source, n, dtype), op, root)
    if rank == _int(root):
        _buffer(target, n, dtype).copy_(total)


def HcclReduceScatter(source, target, n, dtype, op, comm, stream, *_):
    mine = _buffer(source, n * _size(comm), dtype)
    rank, total = _reduce("ReduceScatter", comm, stream, mine, op)
    _buffer(target, n, dtype).copy_(total[rank * n : (rank + 1) * n])


def HcclBroadcast(address, n, dtype, root, comm, stream, *_):
    _, parts = _collect("Broadcast", comm, stream, _buffer(address, n, dtype), root=root)
    _buffer(address, n, dtype).copy_(parts[_int(root)])


def HcclAllGather(source, target, n, dtype, comm, stream, *_):
    _, parts = _collect("AllGather", comm, stream, _buffer(source, n, dtype))
    _buffer(target, parts.numel(), dtype).copy_(parts.flatten())


def HcclScatter(source, target, n, dtype, root, comm, stream, *_):
    out, size = _buffer(target, n, dtype), n * _size(comm)
    is_root = _communicators[comm - 1].rank == _int(root)
    mine = _buffer(source, size, dtype) if is_root else out.new_empty(size)
    rank, parts = _collect("Scatter", comm, stream, mine, root=root)
    out.copy_(parts[_int(root), rank * n : (rank + 1) * n])


def HcclAlltoAll(source, n, dtype, target, _n, _dtype, comm, stream, *_):
    mine = _buffer(source, n * _size(comm), dtype)
    rank, parts = _collect("AlltoAll", comm, stream, mine)
    _buffer(target, len(mine), dtype).copy_(parts[:, rank * n : (rank + 1) * n].flatten())


def HcclAlltoAllV(source, ns, starts, dtype, target, ms, places, _dtype, handle, stream):
    def pieces(address, *tables):
        sizes, offsets = (memory.at(table, _size(handle), torch.int64).tolist() for table in tables)
        width = _DTYPES[_int(dtype)].itemsize
        return [
            _buffer(address + at * width, n, dtype) for at, n in zip(offsets, sizes, strict=True)
        ]

    sent, received = pieces(source, ns, starts), pieces(target, ms, places)
    comm = _begin("AlltoAllV", handle, stream, sum(piece.nbytes for piece in sent), 0, _int(dtype))
    received[comm.rank].copy_(sent[comm.rank])
    peers = [peer for peer in range(comm.size) if peer != comm.rank]
    items = [(True, sent[p], p) for p in peers] + [(False, received[p], p) for p in peers]
    comm.exchange(items, _ALL_TO_ALL)


def _transfer(name, handle, stream, items):
    comm = _communicators[handle - 1]
    _count(name, comm, sum(data.nbytes for sends, data, _ in items if sends))
    streams.enqueue(stream, partial(comm.exchange, items, _SENDS))


def HcclSend(source, n, dtype, peer, comm, stream, *_):
    _transfer("Send", comm, stream, [(True, _buffer(source, n, dtype), _int(peer))])


def HcclRecv(target, n, dtype, peer, comm, stream, *_):
    _transfer("Recv", comm, stream, [(False, _buffer(target, n, dtype), _int(peer))])


def HcclBatchSendRecv(table, rows, comm, stream, *_):
    # Each row is an HcclSendRecvItem: the kind, the buffer, the count, then the dtype and the peer.
    rows = memory.at(table, 4 * _int(rows), torch.int64).view(-1, 4).tolist()
    items = [
        (_int(kind) == 0, _buffer(at, n, last), _int(last >> 32)) for kind, at, n, last in rows
    ]
    tasks = {(sends, peer) for sends, _, peer in items}
    demand(len(tasks) == len(items), "a batch has at most one send and one receive for each peer")
    _transfer("BatchSendRecv", comm, stream, items)
