"""The reductions that HCCL lacks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()

_REDUCTIONS: list[tuple[Any, Callable[..., torch.Tensor]]] = [
    (dist.ReduceOp.SUM, torch.sum),
    (dist.ReduceOp.AVG, torch.mean),
    (dist.ReduceOp.MIN, torch.amin),
    (dist.ReduceOp.MAX, torch.amax),
    (dist.ReduceOp.PRODUCT, torch.prod),
]


@PATCHES.wrap(
    "torch.distributed.all_reduce",
    reason="HCCL cannot reduce float64, and float32 would round Megatron's start time by a minute.",
)
def all_reduce(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if tensor.dtype != torch.float64 or tensor.is_cpu or dist.get_rank(group) < 0:
        return original(tensor, op, group, async_op)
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
