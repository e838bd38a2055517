"""PyTorch's CPU flash kernel, for the long plain sequences on which it beats our blocks.

Tensors are those of `blockwise`: by head, with scores in base 2.
"""

import torch
from torch import Tensor

from mindspeed_ext.ops.masks import Band
from mindspeed_ext.ops.portable.precision import LOG2_E

# The fewest keys. On a triangle the kernel also computes a strip of hidden scores.
_FULL_KEYS, _TRIANGLE_KEYS = 2048, 4096


def pays(band: Band, q: Tensor, v: Tensor) -> bool:
    if not q.is_cpu or q.shape[-1] != v.shape[-1] or q.numel() == 0:
        return False
    if band.is_full:
        return band.skv >= _FULL_KEYS
    return band.is_lower_triangle and band.sq == band.skv >= _TRIANGLE_KEYS


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return q.transpose(1, 2), *(x[:, None].expand(-1, q.shape[2], -1, -1) for x in (k, v))


def forward(band: Band, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *_operands(q, k, v), 0.0, not band.is_full, scale=1 / LOG2_E
    )
    return out.transpose(1, 2), lse.mT.unsqueeze(3) * LOG2_E


def backward(
    band: Band, inputs: tuple[Tensor, ...], out: Tensor, lse: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, each [pairs, s, heads, d]."""
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad.transpose(1, 2),
        *_operands(*inputs),
        out.transpose(1, 2),
        (lse.squeeze(3) / LOG2_E).mT,
        0.0,
        not band.is_full,
        scale=1 / LOG2_E,
    )
    d_q, *d_kv = (x.transpose(1, 2) for x in grads)
    return d_q, *(x if x.shape[2] == 1 else x.sum(2, keepdim=True) for x in d_kv)
