"""What the one-process run computes by itself, where level 0 would run the code under test."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def substitute(chunk: Any) -> None:
    for name, module in chunk.named_modules():
        if isinstance(module, (torch.nn.LayerNorm, torch.nn.RMSNorm)):
            vars(module)["forward"] = partial(_norm, chunk.config, module)
        elif name.endswith(".core_attention"):
            vars(module)["forward"] = partial(_attend, module.forward)


def hidden_keys(starts: Tensor) -> Tensor:
    """The attention mask for rows in which `starts` marks each document's first token."""
    owners = starts.cumsum(1)
    return ~(owners[:, None, :, None] == owners[:, None, None, :]).tril()


def _norm(config: Any, norm: Any, x: Tensor) -> Tensor:
    centred = config.normalization == "LayerNorm"
    x = x.float() - x.float().mean(-1, keepdim=True) if centred else x.float()
    x = x / (x.square().mean(-1, keepdim=True) + config.layernorm_epsilon).sqrt()
    x = x * (norm.weight + 1 if config.layernorm_zero_centered_gamma else norm.weight)
    return (x + norm.bias if centred else x).to(dtype=norm.weight.dtype)


def _attend(
    stock: Callable[..., Tensor], *args: Any, packed_seq_params: Any = None, **kwargs: Any
) -> Tensor:
    """Stock attention knows no packed documents, and gets a mask for them."""
    if packed_seq_params is None:
        return stock(*args, **kwargs)
    query, key, value = (x[:, None] for x in args[:3])
    places = torch.arange(len(query), device=query.device)
    starts = torch.isin(places, packed_seq_params.cu_seqlens_q)
    return stock(query, key, value, hidden_keys(starts[None]), **kwargs)[:, 0]
