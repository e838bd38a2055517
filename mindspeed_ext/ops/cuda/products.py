"""Matrix products by group, and products that accumulate in fp32."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, compress

import torch
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.cuda import limits
from mindspeed_ext.ops.grouped import GroupedKernels, GroupedLinear
from mindspeed_ext.ops.portable.products import LoopKernels
from mindspeed_ext.ops.transfer import upload

# Earlier releases of `addmm` refuse an addend that is wider than the factors.
_ADDS_IN_FP32 = torch.__version__ >= "2.11"
_HAS_GROUPED_MM = torch.__version__ >= "2.9"
# On other GPUs `_grouped_mm` is a loop that waits for the device.
_GROUPED_MM_MAJORS = (9, 10)
_MAX_GROUPS = 1023
#: From this many multiplications an expert, its own product fills the GPU and hides its launch.
_LARGE_PRODUCT = 1 << 32


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    widens = total.dtype == torch.float32 and grad.dtype == x.dtype in limits.HALVES
    if widens and _ADDS_IN_FP32 and limits.capability(x.device) >= (8, 0) and x.numel():
        torch.addmm(total, grad.t(), x, out_dtype=total.dtype, out=total)
    else:
        portable.add_weight_gradient(total, grad, x)


@lru_cache(maxsize=256)
def _ends(counts: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(list(accumulate(counts)), device, torch.int32)


def _grouped_mm(left: Tensor, right: Tensor, counts: Sequence[int]) -> Tensor:
    return torch.ops.aten._grouped_mm(left, right, _ends(tuple(counts), left.device))


class _GroupedMatmul(GroupedKernels):
    """All experts in one product. It takes the weights as one tensor, so each pass stacks them."""

    def forward(self, x: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return _grouped_mm(limits.aligned(x), torch.stack(list(weights)).mT, counts)

    def input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return _grouped_mm(limits.aligned(grad), torch.stack(list(weights)), counts)

    def _stacked_weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Tensor:
        """What the kernel writes for an expert without rows is not documented, nor read here."""
        return _grouped_mm(limits.aligned(grad).mT, limits.aligned(x), counts)

    def weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        grads = self._stacked_weight_grads(grad, x, counts).unbind()
        if idle := [part for part, count in zip(grads, counts, strict=True) if not count]:
            torch._foreach_zero_(idle)
        return grads

    def add_weight_grads(
        self, buffers: Sequence[Tensor], grad: Tensor, x: Tensor, counts: Sequence[int]
    ) -> None:
        # With two dtypes, `_foreach_add_` would launch a kernel for each expert.
        grads = self._stacked_weight_grads(grad, x, counts).to(buffers[0].dtype).unbind()
        torch._foreach_add_(list(compress(buffers, counts)), list(compress(grads, counts)))


def _grouping_pays(x: Tensor, weights: Sequence[Tensor]) -> bool:
    return (
        _HAS_GROUPED_MM
        and limits.capability(x.device)[0] in _GROUPED_MM_MAJORS
        and x.dtype == weights[0].dtype == torch.bfloat16
        and 1 < len(weights) <= _MAX_GROUPS
        and not any(size % limits.ALIGNMENT for size in weights[0].shape)
        and 0 < len(x) * weights[0].numel() < _LARGE_PRODUCT * len(weights)
    )


def grouped_linear(
    x: Tensor, weights: Sequence[Tensor], counts: Sequence[int], buffers: Sequence[Tensor] | None
) -> Tensor:
    kernels = _GroupedMatmul() if _grouping_pays(x, weights) else LoopKernels(add_weight_gradient)
    return GroupedLinear.apply(kernels, x, counts, buffers, *weights)
