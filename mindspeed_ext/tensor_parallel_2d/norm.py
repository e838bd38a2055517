"""LayerNorm and RMSNorm over features that are cut among a group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops.portable.precision import wide_dtype
from mindspeed_ext.process_groups.groups import GroupInfo
from mindspeed_ext.tensor_parallel_2d.transfers import all_gather_async


def normalize(x: Tensor, gain: Tensor, comm: GroupInfo, eps: float, centered: bool) -> Tensor:
    """`gain` is this rank's part; `centered` subtracts the mean, as LayerNorm does."""
    return _Normalize.apply(x, gain, comm, eps, centered)


def _moments(x: Tensor, comm: GroupInfo, centered: bool) -> tuple[Tensor | None, Tensor]:
    """The mean and the mean square about it. Parts are centred first, which keeps precision."""
    if not centered:
        square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        dist.all_reduce(square, group=comm.group)
        return None, square / (x.shape[-1] * comm.size)
    own = torch.stack(torch.var_mean(x, -1, correction=0, keepdim=True))
    variances, means = all_gather_async(own[None], comm)().unbind(1)
    between, mean = torch.var_mean(means, 0, correction=0)
    return mean, variances.mean(0) + between


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, comm: GroupInfo, eps: float, centered: bool
    ) -> Any:
        wide = x.to(wide_dtype(x))
        mean, square = _moments(wide, comm, centered)
        scale = (square + eps).rsqrt_()
        ctx.save_for_backward(x, gain, mean, scale)
        ctx.comm = comm
        return ((wide if mean is None else wide - mean) * scale).mul_(gain).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, mean, scale = ctx.saved_tensors
        unit = (x if mean is None else x - mean) * scale
        d_unit, along = grad * gain.to(unit.dtype), grad * unit
        terms = [along * gain] if mean is None else [along * gain, d_unit]
        means = torch.stack([term.mean(-1, keepdim=True) for term in terms]) / ctx.comm.size
        work = dist.all_reduce(means, group=ctx.comm.group, async_op=True)
        d_gain = along.flatten(0, -2).sum(0).to(gain.dtype)
        work.wait()
        d_unit.addcmul_(unit, means[0], value=-1)
        d_x = (d_unit if mean is None else d_unit.sub_(means[1])).mul_(scale)
        return d_x.to(x.dtype), d_gain, None, None, None
