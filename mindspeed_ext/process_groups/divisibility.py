"""Refuse sizes that do not divide, with the arithmetic and the nearest sizes that do."""

from collections.abc import Iterable
from math import isqrt, prod

from mindspeed_ext.errors import ConfigError


def require_positive(name: str, size: object) -> None:
    if not isinstance(size, int) or size < 1:
        raise ConfigError(f"{name} must be a whole number of at least 1, not {size!r}.")


def require_divisible(name: str, total: int, factors: dict[str, int], unit: int = 0) -> None:
    """Raise unless the product of `factors` divides `total`.

    unit: what a suggested total must be a multiple of, where that is more than the product.
    """
    product = prod(factors.values())
    if total % product == 0:
        return
    arithmetic = " x ".join(f"{label} {size}" for label, size in factors.items())
    if len(factors) > 1:
        arithmetic += f" = {product}"
    unit = unit or product
    below = total - total % unit
    fixes = [f"{name} {_either(size for size in (below, below + unit) if size)}"]
    for label, size in factors.items():
        room, remainder = divmod(total, product // size)
        if remainder == 0:
            fixes.append(f"{label} {_either(_nearest_divisors(room, size))}")
    raise ConfigError(
        f"{name} {total} is not divisible by {arithmetic} "
        f"({total} = {total // product} x {product} + {total % product}). "
        f"Nearest sizes that divide: {'; '.join(fixes)}."
    )


def _nearest_divisors(number: int, wanted: int) -> list[int]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    divisors = sorted({*small, *(number // d for d in small)})
    return [d for d in divisors if d < wanted][-1:] + [d for d in divisors if d > wanted][:1]


def _either(sizes: Iterable[int]) -> str:
    return " or ".join(map(str, sizes))
