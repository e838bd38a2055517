"""Where HCCL differs from NCCL: its timeouts, its batches of sends, and its reductions."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()

_REDUCTIONS: list[tuple[Any, Callable[..., torch.Tensor]]] = [
    (dist.ReduceOp.SUM, torch.sum),
    (dist.ReduceOp.AVG, torch.mean),
    (dist.ReduceOp.MIN, torch.amin),
    (dist.ReduceOp.MAX, torch.amax),
    (dist.ReduceOp.PRODUCT, torch.prod),
]


#: Seconds. Within these ranges, every Ascend chip takes the variable.
_CONNECT_RANGE, _EXEC_RANGE = (120, 7200), (68, 17340)
#: HCCL must give up before torch's watchdog does, or its log of the cause is lost.
_WATCHDOG_MARGIN = 20


def timeouts(seconds: float) -> dict[str, int]:
    """HCCL's variables for a job whose ranks wait that long for each other."""
    wanted = {
        "HCCL_CONNECT_TIMEOUT": (seconds, *_CONNECT_RANGE),
        "HCCL_EXEC_TIMEOUT": (seconds - _WATCHDOG_MARGIN, *_EXEC_RANGE),
    }
    return {name: int(min(max(n, low), high)) for name, (n, low, high) in wanted.items()}


@PATCHES.wrap(
    "torch.distributed.init_process_group",
    reason="HCCL does not read the group's timeout, and by itself waits 120 s for a late rank.",
)
def set_timeouts(original: Call, *args: Any, **kwargs: Any) -> Any:
    timeout = bind(original, args, kwargs).arguments["timeout"] or dist.default_pg_timeout
    for name, seconds in timeouts(timeout.total_seconds()).items():
        os.environ.setdefault(name, str(seconds))
    return original(*args, **kwargs)


@PATCHES.wrap(
    "torch.distributed.batch_isend_irecv",
    reason="A batch may hold only one send and one receive for each peer, up to CANN 9.0.",
)
def batch_in_rounds(
    original: Call, p2p_op_list: list[dist.P2POp], *args: Any, **kwargs: Any
) -> Any:
    rounds: dict[int, list[dist.P2POp]] = defaultdict(list)
    seen: Counter[tuple[Any, int]] = Counter()
    for operation in p2p_op_list:
        rounds[seen[operation.op, operation.peer]].append(operation)
        seen[operation.op, operation.peer] += 1
    if len(rounds) < 2:
        return original(p2p_op_list, *args, **kwargs)
    return [work for batch in rounds.values() for work in original(batch, *args, **kwargs)]


@PATCHES.wrap(
    "torch.distributed.all_reduce",
    reason="HCCL cannot reduce float64, and float32 would round Megatron's start time by a minute.",
)
def all_reduce(
    original: Call,
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    *args: Any,
    **options: Any,
) -> Any:
    if tensor.dtype != torch.float64 or tensor.is_cpu or dist.get_rank(group) < 0:
        return original(tensor, op, group, async_op, *args, **options)
    work = reduce_on_host(tensor, op, group)
    return work if async_op else None


def reduce_on_host(tensor: torch.Tensor, op: Any, group: Any) -> Any:
    """All-reduce a small float64 tensor by gathering its bits. Returns the finished work."""
    reduction = next((fn for known, fn in _REDUCTIONS if op == known), None)
    if reduction is None:
        raise ConfigError(f"all_reduce of float64 on an NPU does not support {op}")
    ranks = dist.get_world_size(group)
    bits = tensor.detach().cpu().reshape(-1).view(torch.int64).to(tensor.device)
    gathered = bits.new_empty(ranks * len(bits))
    work = dist.all_gather_into_tensor(gathered, bits, group, async_op=True)
    work.wait()
    values = gathered.cpu().view(torch.float64).view(ranks, *tensor.shape)
    tensor.detach().copy_(reduction(values, dim=0))
    return work
