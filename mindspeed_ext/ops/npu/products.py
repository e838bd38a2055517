"""Matrix products by group, and products that accumulate in fp32."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import gcd

import torch
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.grouped import GroupedKernels, GroupedLinear
from mindspeed_ext.ops.npu.limits import fusable
from mindspeed_ext.ops.portable.products import LoopKernels
from mindspeed_ext.ops.transfer import upload

_MAX_GROUPS = 1024
_MAX_LISTED_WEIGHTS = 128
_INNER_LIMIT = 65536
_SPLIT_ROWS, _SPLIT_INNER = 0, 2
_HALVES = (torch.float16, torch.bfloat16)


@lru_cache(maxsize=256)
def _ends(counts: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(list(accumulate(counts)), device, torch.int64)


def _add_products(totals: Tensor, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Tensor:
    """totals[e] += grad_e^T x_e, from half precision into one contiguous fp32 tensor."""
    ends = _ends(tuple(counts), x.device)
    return torch.ops.npu.npu_grouped_matmul_add_(totals, grad.contiguous(), x.contiguous(), ends)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    fits = (
        total.dtype == torch.float32 and total.is_contiguous() and max(total.shape) < _INNER_LIMIT
    )
    if fits and fusable(grad, x, dtypes=_HALVES):
        _add_products(total[None], grad, x, [len(x)])
    else:
        portable.add_weight_gradient(total, grad, x)


@lru_cache(maxsize=1024)
def _rows_at(offsets: tuple[int, ...], size: int, device: torch.device) -> tuple[Tensor, int]:
    """Cut memory into rows so that each of some tensors is whole rows. Those rows; their width."""
    width = gcd(size, *offsets)
    starts = torch.tensor(offsets, device="cpu")[:, None] // width
    return upload((starts + torch.arange(size // width, device="cpu")).flatten(), device), width


def _add_each(buffers: Sequence[Tensor], parts: Tensor) -> None:
    """buffers[e] += parts[e], in one launch if they lie in one storage, as Megatron's do."""
    first = min(buffers, key=Tensor.storage_offset)
    storages = {buffer.untyped_storage().data_ptr() for buffer in buffers}
    if len(storages) > 1 or not all(buffer.is_contiguous() for buffer in buffers):
        torch._foreach_add_(list(buffers), parts.to(first.dtype).unbind())
        return
    offsets = tuple(buffer.storage_offset() - first.storage_offset() for buffer in buffers)
    rows, width = _rows_at(offsets, first.numel(), first.device)
    span = first.as_strided(((max(offsets) + first.numel()) // width, width), (width, 1))
    span.index_add_(0, rows, parts.view(-1, width).to(span.dtype))


class _GroupedMatmul(GroupedKernels):
    """All experts in one `npu_grouped_matmul`, which has no autograd formula of its own."""

    def _product(
        self, x: Tensor, others: list[Tensor], counts: Sequence[int], split: int
    ) -> Tensor:
        ends = _ends(tuple(counts), x.device)
        return torch.ops.npu.npu_grouped_matmul(
            [x], others, group_list=ends, split_item=3, group_type=split, group_list_type=0
        )[0]

    def forward(self, x: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        transposed = [weight.mT for weight in _operands(weights)]
        return self._product(x.contiguous(), transposed, counts, _SPLIT_ROWS)

    def input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return self._product(grad, _operands(weights), counts, _SPLIT_ROWS)

    def _stacked_weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Tensor:
        grads = self._product(grad.mT, [x.contiguous()], counts, _SPLIT_INNER)
        if all(counts):
            return grads
        # What the operator writes for an empty group is not documented.
        return grads.masked_fill_(upload([[[not count]] for count in counts], x.device), 0)

    def weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        return self._stacked_weight_grads(grad, x, counts).unbind()

    def add_weight_grads(
        self, buffers: Sequence[Tensor], grad: Tensor, x: Tensor, counts: Sequence[int]
    ) -> None:
        if x.dtype in _HALVES and buffers[0].dtype == torch.float32:
            zeros = buffers[0].new_zeros(len(buffers), *buffers[0].shape)
            _add_each(buffers, _add_products(zeros, grad, x, counts))
        else:
            _add_each(buffers, self._stacked_weight_grads(grad, x, counts))


def _operands(weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights as a list, which costs no copy, or stacked where the operator demands it."""
    if len(weights) > _MAX_LISTED_WEIGHTS or weights[0].dtype == torch.float32:
        return [torch.stack(list(weights))]
    return [weight.contiguous() for weight in weights]


def grouped_linear(
    x: Tensor, weights: Sequence[Tensor], counts: Sequence[int], buffers: Sequence[Tensor] | None
) -> Tensor:
    fits = 1 < len(weights) <= _MAX_GROUPS and max(weights[0].shape) < _INNER_LIMIT
    kernels = (
        _GroupedMatmul() if fits and fusable(x, *weights) else LoopKernels(add_weight_gradient)
    )
    return GroupedLinear.apply(kernels, x, counts, buffers, *weights)
