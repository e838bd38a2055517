"""Matrix products that accumulate."""

from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left right, where `total` may be wider than the factors."""
    if total.dtype == left.dtype == right.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
