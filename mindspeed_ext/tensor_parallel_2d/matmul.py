"""The product with a weight that is cut both ways, for 2D TP and for nd-matmul."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_ext.ops.portable.precision import matmul_dtype
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.groups import GroupInfo
from mindspeed_ext.tensor_parallel_2d import transfers


@dataclass(frozen=True)
class WeightGrid:
    """How a weight of [outputs, inputs] is shared.

    Coming in, tokens are cut among `outputs` and features among `inputs`. Going out, the reverse.
    """

    outputs: GroupInfo
    inputs: GroupInfo
    overlap_gather: bool = False
    overlap_backward_gather: bool = False
    overlap_sum: bool = False


def linear(x: Tensor, weight: Tensor, cut: WeightGrid) -> Tensor:
    """This rank's tile of `x @ weight.T`, from its tiles of both."""
    # A sequence is checked as it enters the block, but Megatron may run an MLP on chunks of it.
    tokens = len(x) * cut.outputs.size
    require_divisible(
        "a linear layer's token count", tokens, {"its input's parts": cut.inputs.size}
    )
    return _Linear.apply(x, weight, cut)


def _times(matrix: Tensor) -> transfers.RowMap:
    dtype = matmul_dtype(matrix)
    factor = matrix.to(dtype)

    def multiply(x: Tensor, out: Tensor | None) -> Tensor:
        if dtype == x.dtype:
            return torch.matmul(x, factor, out=out)
        product = x.to(dtype) @ factor
        return product.to(x.dtype) if out is None else out.copy_(product)

    return multiply


def _gathered_product(
    x: Tensor, matrix: Tensor, comm: GroupInfo, ring: bool
) -> tuple[Tensor, Tensor]:
    if ring and comm.size > 1:
        return transfers.map_while_gathering(x, comm, _times(matrix), matrix.shape[1])
    whole = transfers.all_gather_async(x, comm)()
    return whole, _times(matrix)(whole, None)


class _Linear(torch.autograd.Function):
    """Keeps only its own tile of the input, and gathers it again going backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, cut: WeightGrid) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.cut = cut
        if cut.overlap_sum:
            whole = transfers.all_gather_async(x, cut.outputs)()
            return transfers.sum_while_mapping(whole, cut.inputs, _times(weight.t()))
        _, product = _gathered_product(x, weight.t(), cut.outputs, cut.overlap_gather)
        summed = transfers.reduce_scatter_async(product, cut.inputs)()
        return summed.detach()  # not a view, to autograd

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), cut, trained = ctx.saved_tensors, ctx.cut, ctx.needs_input_grad[1]
        whole = transfers.all_gather_async(x, cut.outputs) if trained else None
        grad, product = _gathered_product(grad, weight, cut.inputs, cut.overlap_backward_gather)
        d_x = transfers.reduce_scatter_async(product, cut.outputs)
        d_weight = None
        if whole:
            d_weight = _times(whole().flatten(0, -2))(grad.flatten(0, -2).t(), None)
        return d_x(), d_weight, None
