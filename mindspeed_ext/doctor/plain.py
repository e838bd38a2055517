"""Each fused operator as its textbook formula. These share no code with the operators."""

from itertools import pairwise

import torch
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    repeats = query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    scores = torch.einsum("ibnd,jbnd->bnij", query, key) * scale
    ahead = torch.arange(len(key)) - torch.arange(len(query))[:, None]
    hidden = (ahead > 0) & causal
    if window:
        hidden = hidden | (-ahead > window[0]) | (ahead > window[1])
    if mask is not None:
        hidden = hidden | mask
    probs = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("bnij,jbnd->ibnd", probs, value)


def packed_attention(*qkv: Tensor, scale: float, causal: bool, cu_seqlens_q: list[int]) -> Tensor:
    sequences = ([t[start:end, None] for t in qkv] for start, end in pairwise(cu_seqlens_q))
    return torch.cat([attention(*one, scale=scale, causal=causal)[:, 0] for one in sequences])


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def swiglu(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x[..., :half] * x[..., :half].sigmoid() * x[..., half:]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    channel, half = torch.arange(x.shape[-1]), x.shape[-1] // 2
    is_first = channel % 2 == 0 if interleaved else channel < half
    sign = 1 - 2 * is_first.long()
    partner = channel - sign * (1 if interleaved else half)
    return x * cos + sign * x[..., partner] * sin


def grouped_linear(x: Tensor, *weights: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([rows @ w.T for rows, w in zip(x.split(counts), weights, strict=True)])


def route(tokens: Tensor, gains: Tensor, routing_map: Tensor) -> Tensor:
    """Permute, multiply the rows by `gains`, and unpermute."""
    selection = torch.eye(len(tokens), dtype=tokens.dtype)[routing_map.T.nonzero()[:, 1]]
    return selection.T @ (selection @ tokens * gains)


def weighted(tokens: Tensor, probs: Tensor, routing_map: Tensor) -> Tensor:
    """Permute, multiply each row by its expert's probability, and unpermute."""
    return tokens * (probs * routing_map).sum(1, keepdim=True)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return logits.logsumexp(-1) - logits.gather(-1, target[..., None])[..., 0]


def adamw(
    param: Tensor,
    grads: Tensor,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> Tensor:
    """`param` after one step for each of `grads`."""
    mean = square = torch.zeros_like(param)
    for step, grad in enumerate(grads, start=1):
        mean = beta1 * mean + (1 - beta1) * grad
        square = beta2 * square + (1 - beta2) * grad**2
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        param = param - lr * (update + weight_decay * param)
    return param
