"""Fused operators: one signature each, with a backend for NPUs, one for GPUs and a portable one.

The functions here check their arguments and call the function of the same name in `ops.npu` or
`ops.cuda`, by the tensors' device, or else in `ops.portable`. Layouts are Megatron's. Nothing here
imports Megatron.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_ext.ops import checks
from mindspeed_ext.ops.masks import FULL, AttentionSpec, BlockResult

__all__ = [
    "adamw",
    "add_weight_gradient",
    "attention",
    "attention_block",
    "cross_entropy",
    "grouped_linear",
    "permute",
    "permute_top_k",
    "rms_norm",
    "rope",
    "swiglu",
    "unpermute",
    "use_body",
]

_DEVICES = ("npu", "cuda")
_forced: str | None = None


@contextmanager
def use_body(name: str | None) -> Iterator[None]:
    """Force the "npu", "cuda" or "portable" backends on any device. None follows the device."""
    global _forced
    checks.require(name in (*_DEVICES, "portable", None), f"unknown op backend {name!r}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


@cache
def _load(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _backend(tensor: Tensor) -> Any:
    kind = tensor.device.type
    return _load(_forced or (kind if kind in _DEVICES else "portable"))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
    cu_seqlens_q: Tensor | Sequence[int] | None = None,
    cu_seqlens_kv: Tensor | Sequence[int] | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention that never stores the scores. Returns the query's layout.

    `query` is [sq, b, n, d]; `key` and `value` are [skv, b, g, d], where g divides n and the
    value's head size may differ. Packed sequences are [t, n, d], with cumulative lengths that
    start at 0 and end at t; `cu_seqlens_kv` defaults to `cu_seqlens_q`.

    `causal` and `window` align the last query with the last key. `window` is (left, right), with
    -1 for no bound. `mask` is boolean, True where hidden, and broadcasts to [b, 1, sq, skv]. The
    three combine; a query that sees no key gives zeros. Dropout draws from the device's default
    generator.
    """
    bounds = checks.attention((query, key, value), window, cu_seqlens_q, cu_seqlens_kv, dropout_p)
    left, right = window or FULL
    mask = checks.attention_mask(mask, query, key)
    spec = AttentionSpec(scale, (left, 0 if causal else right), mask, bounds, dropout_p)
    return _backend(query).attention(query, key, value, spec)


def attention_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
    cu_seqlens_q: Sequence[int] | None = None,
    cu_seqlens_kv: Sequence[int] | None = None,
    dropout_p: float = 0.0,
) -> BlockResult:
    """`attention` to a part of the keys, outside autograd. Returns `out, lse, gradients`.

    Packed sequences keep a batch of 1, and causal is the window (-1, 0). `lse` [sq, b, n, 1]
    is the log of each query's sum of exp(score), by which parts merge; it is `masks.BLIND` for a
    query that sees no key. Results may be wider than the inputs.

    `gradients(query, key, value, out, lse, grad)` takes the merged `out` and `lse`,
    and gives this part's share of the three gradients. It holds no tensor but the mask.
    """
    q, k, v = (x if cu_seqlens_q is None else x.squeeze(1) for x in (query, key, value))
    bounds = checks.attention((q, k, v), window, cu_seqlens_q, cu_seqlens_kv, dropout_p)
    checks.require(query.dim() == 4, "attention_block takes four dimensions", query=query)
    left, right = window or FULL
    spec = AttentionSpec(scale, (left, right), checks.attention_mask(mask, q, k), bounds, dropout_p)
    return _backend(query).attention_block(query.detach(), key.detach(), value.detach(), spec)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, grad_buffer: Tensor | None = None) -> Tensor:
    """Divide by the root mean square of the last dimension and scale. Keeps the dtype of `x`.

    `grad_buffer` takes the weight's gradient, as in `grouped_linear`.
    """
    checks.rms_norm(x, weight)
    return _backend(x).rms_norm(x, weight, eps, grad_buffer)


def swiglu(x: Tensor) -> Tensor:
    """SiLU of the first half of the last dimension, times the second half."""
    checks.swiglu(x)
    return _backend(x).swiglu(x)


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate the first r channels of `x` [s, b, n, d]: `x * cos + rotate(x) * sin`.

    `cos` and `sin` are [s, 1, 1, r] or [s, b, 1, r], in the dtype of `x`, and get no gradient.
    Channel i pairs with i + r/2, or with its neighbour when `interleaved`.
    """
    checks.rope(x, cos, sin)
    return _backend(x).rope(x, cos, sin, interleaved=interleaved)


def grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Sequence[int],
    *,
    grad_buffers: Sequence[Tensor] | None = None,
) -> Tensor:
    """Multiply `counts[e]` consecutive rows of `x` [m, k] by the transpose of `weights[e]` [n, k].

    With `grad_buffers` (Megatron's `main_grad`, which may be fp32), weight gradients are added
    into those, and autograd gets uninitialised placeholders so that its hooks still fire.
    """
    checks.grouped_linear(x, weights, counts, grad_buffers)
    return _backend(x).grouped_linear(x, weights, counts, grad_buffers)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """`total` [n, k] += the transpose of `grad` [m, n] times `x` [m, k]. `total` may be wider."""
    checks.add_weight_gradient(total, grad, x)
    _backend(x).add_weight_gradient(total, grad, x)


def permute(
    tokens: Tensor, routing_map: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    """Copy each row of `tokens` [t, h] once for each expert that `routing_map` [t, e] gives it.

    Returns the rows sorted by expert, then by token, and the int64 source token of each row.
    `num_out_tokens`, the number of entries set in the map, saves a wait for the device.
    """
    checks.permute(tokens, routing_map)
    return _backend(tokens).permute(tokens, routing_map, num_out_tokens)


def permute_top_k(
    tokens: Tensor, probs: Tensor, routing_map: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`permute` for a map that gives every token `top_k` experts, which is not checked.

    Returns the rows, the entry of `probs` [t, e] for each, and an order for `unpermute` alone.
    """
    checks.permute(tokens, routing_map)
    return _backend(tokens).permute_top_k(tokens, probs, routing_map, top_k)


def unpermute(permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
    """Sum the rows of `permuted` into the tokens that `order` names. Other tokens are zero."""
    checks.unpermute(permuted, order)
    return _backend(permuted).unpermute(permuted, order, num_tokens)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The fp32 loss of each token, from this rank's slice of the vocabulary, [..., vocab / tp].

    `group` holds the ranks that share the vocabulary; None means that this rank has all of it.
    As in Megatron, a target outside the vocabulary counts as the largest logit, and smoothing
    spreads `label_smoothing` over the other vocab - 1 entries. `logits` is left unchanged.
    """
    checks.cross_entropy(logits, target, label_smoothing)
    return _backend(logits).cross_entropy(logits, target, group, label_smoothing)


def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """One AdamW step, in place. `steps`, torch.optim's per-parameter counters, go up by one."""
    checks.adamw(params, grads, exp_avgs, exp_avg_sqs, steps)
    if params:
        rates = dict(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
        _backend(params[0]).adamw(params, grads, exp_avgs, exp_avg_sqs, steps, **rates)
