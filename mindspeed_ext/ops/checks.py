"""Argument checks of the fused operators. They run before either backend."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from mindspeed_ext.errors import ConfigError


def require(condition: bool, problem: str, **tensors: Tensor) -> None:
    """Raise ConfigError with `problem` and the shapes of `tensors` unless `condition` holds."""
    if not condition:
        shapes = ", ".join(f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors.items())
        raise ConfigError(f"{problem}; got {shapes}" if shapes else problem)


def sequence_bounds(cu_seqlens: Tensor | Sequence[int] | None, packed: Tensor) -> list[int] | None:
    """Cumulative lengths as a list that covers exactly the tokens of `packed`."""
    if cu_seqlens is None:
        return None
    bounds = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    covers = len(bounds) > 1 and bounds[0] == 0 and bounds[-1] == len(packed)
    if not covers or any(start > end for start, end in pairwise(bounds)):
        raise ConfigError(
            f"attention: cumulative lengths must rise from 0 to {len(packed)}; got {bounds}"
        )
    return bounds


def attention(
    qkv: Sequence[Tensor],
    window: tuple[int, int] | None,
    cu_seqlens_q: Tensor | Sequence[int] | None,
    cu_seqlens_kv: Tensor | Sequence[int] | None,
    dropout_p: float,
) -> tuple[list[int], list[int]]:
    """Returns the cumulative lengths of the queries and of the keys, packed or not."""
    query, key, value = qkv
    bounds_q = sequence_bounds(cu_seqlens_q, query)
    bounds_kv = sequence_bounds(bounds_q if cu_seqlens_kv is None else cu_seqlens_kv, key)
    require(
        len(bounds_q or ()) == len(bounds_kv or ()),
        "attention: cu_seqlens_q and cu_seqlens_kv must hold the same number of sequences",
    )
    require(
        query.dim() == key.dim() == value.dim() == (3 if bounds_q else 4)
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[1:-2] == key.shape[1:-2]
        and query.shape[-1] == key.shape[-1]
        and query.shape[-2] % key.shape[-2] == 0,
        "attention takes [sq, b, n, d] and [skv, b, g, d] with g dividing n, without b if packed",
        query=query,
        key=key,
        value=value,
    )
    require(
        window is None or (len(window) == 2 and min(window) >= -1),
        f"attention: window is (left, right), each at least -1; got {window}",
    )
    require(0 <= dropout_p < 1, f"attention: dropout must lie in [0, 1); got {dropout_p}")
    return bounds_q or [0, len(query)], bounds_kv or [0, len(key)]


def attention_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """`mask` with four dimensions, each of size 1 or that of [b, 1, sq, skv]."""
    if mask is None:
        return None
    require(query.dim() == 4, "attention: packed sequences take no mask")
    full = (query.shape[1], 1, len(query), len(key))
    sizes = zip(reversed(mask.shape), reversed(full), strict=False)
    require(
        mask.dtype == torch.bool and mask.dim() <= 4 and all(have in (1, n) for have, n in sizes),
        f"attention: the mask must be boolean and broadcast to {list(full)}",
        mask=mask,
    )
    return mask[(None,) * (4 - mask.dim())]


def rms_norm(x: Tensor, weight: Tensor) -> None:
    fits = weight.shape == x.shape[-1:]
    require(fits, "rms_norm: the weight must match the last dimension", x=x, weight=weight)


def swiglu(x: Tensor) -> None:
    require(x.shape[-1] % 2 == 0, "swiglu: the last dimension must be even", x=x)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    require(
        x.dim() == cos.dim() == 4
        and cos.shape == sin.shape
        and cos.shape[:3] in ((len(x), 1, 1), (len(x), x.shape[1], 1))
        and cos.shape[3] % 2 == 0
        and cos.shape[3] <= x.shape[3],
        "rope takes x [s, b, n, d] and tables [s, 1 or b, 1, r] with an even r <= d",
        x=x,
        cos=cos,
        sin=sin,
    )
    learned = torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad)
    require(not learned, "rope: the tables get no gradient, so they must not require one")


def grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Sequence[int],
    grad_buffers: Sequence[Tensor] | None,
) -> None:
    require(
        0 < len(weights) == len(counts) == len(weights if grad_buffers is None else grad_buffers),
        "grouped_linear takes one weight, one count and at most one buffer for each expert",
    )
    require(
        x.dim() == 2 and x.shape[1] == weights[0].shape[1],
        "grouped_linear takes x [m, k] and weights [n, k]",
        x=x,
        weight=weights[0],
    )
    if min(counts) < 0 or sum(counts) != len(x):
        raise ConfigError(f"grouped_linear: the counts {list(counts)} do not split {len(x)} rows")


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    require(
        grad.dim() == x.dim() == 2
        and len(grad) == len(x)
        and total.shape == (grad.shape[1], x.shape[1]),
        "add_weight_gradient takes total [n, k], grad [m, n] and x [m, k]",
        total=total,
        grad=grad,
        x=x,
    )


def permute(tokens: Tensor, routing_map: Tensor) -> None:
    require(
        tokens.dim() == routing_map.dim() == 2 and len(tokens) == len(routing_map),
        "permute takes tokens [t, h] and a routing map [t, e]",
        tokens=tokens,
        routing_map=routing_map,
    )


def unpermute(permuted: Tensor, order: Tensor) -> None:
    fits = permuted.dim() == 2 and order.numel() == len(permuted)
    require(fits, "unpermute takes rows [m, h] and an order [m]", permuted=permuted, order=order)


def cross_entropy(logits: Tensor, target: Tensor, label_smoothing: float) -> None:
    fits = logits.shape[:-1] == target.shape
    require(fits, "cross_entropy takes one target a row of logits", logits=logits, target=target)
    require(
        0 <= label_smoothing < 1,
        f"cross_entropy: label smoothing must lie in [0, 1); got {label_smoothing}",
    )


def adamw(*columns: Sequence[Tensor]) -> None:
    lengths = [len(column) for column in columns]
    require(len(set(lengths)) == 1, f"adamw takes lists of one length; got lengths {lengths}")
