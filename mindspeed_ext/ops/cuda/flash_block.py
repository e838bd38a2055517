"""Attention to a part of the keys, through the kernels that return their log-sum-exp."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.cuda import flash, limits
from mindspeed_ext.ops.masks import BLIND, CAUSAL, FULL, AttentionSpec, BlockResult

# cuDNN builds a plan for each shape, so it is not given the odd lengths of documents.
_CUDNN_MULTIPLE = 512


def _flash(
    inputs: tuple[Tensor, ...], lengths: flash.Sequences, spec: AttentionSpec
) -> BlockResult:
    options, dropout_p = flash.options(spec), spec.dropout_p
    out, stored, *random, _ = torch.ops.aten._flash_attention_forward(
        *flash.operands(lengths, *inputs), *lengths, dropout_p, False, False, **options
    )

    def gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
        *qkv, out, lse, grad = tensors
        operands = flash.operands(lengths, *(x.to(qkv[0].dtype) for x in (grad, *qkv, out)))
        stored = lse[..., 0].permute(1, 2, 0).contiguous()
        stored = stored[0] if lengths.packed else stored
        grads = torch.ops.aten._flash_attention_backward(
            *operands, stored, *lengths, dropout_p, False, *random, **options
        )
        return tuple(flash.restore(lengths, d, x.shape[3]) for d, x in zip(grads, qkv, strict=True))

    # It is [b, n, s] or, packed, [n, s], and infinite for a query that sees no key.
    stored = stored.nan_to_num_(torch.nan, BLIND, BLIND)
    lse = (stored[None] if lengths.packed else stored).permute(2, 0, 1)[..., None]
    return flash.restore(lengths, out, inputs[2].shape[3]), lse, gradients


def _by_head(x: Tensor) -> Tensor:
    """[b, n, s, d], always with the same strides: torch reuses a plan without checking them all."""
    return limits.aligned(x.contiguous()).permute(1, 2, 0, 3)


def _torch_prefers_cudnn(inputs: tuple[Tensor, ...], causal: bool, dropout_p: float) -> bool:
    """Asked with tensors that need gradients, since the backward kernel has limits of its own."""
    query, key, _ = inputs
    if len(query) % _CUDNN_MULTIPLE or len(key) % _CUDNN_MULTIPLE:
        return False
    if causal and len(query) != len(key):  # Its diagonal starts at the first query and key.
        return False
    q, k, v = (x.permute(1, 2, 0, 3).detach().requires_grad_() for x in inputs)
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(q, k, v, None, dropout_p, causal, enable_gqa=True)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def _cudnn(inputs: tuple[Tensor, ...], scale: float, causal: bool, dropout_p: float) -> BlockResult:
    out, stored, *lengths, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *map(_by_head, inputs), None, True, dropout_p, causal, scale=scale
    )
    shape = stored.shape  # Some releases of torch add a last dimension of 1.

    def gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
        *qkv, out, lse, grad = tensors
        operands = (_by_head(x.to(qkv[0].dtype)) for x in (grad, *qkv, out))
        stored = lse.permute(1, 2, 0, 3).contiguous().view(shape)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *operands, stored, seed, offset, None, *lengths, dropout_p, causal, scale=scale
        )
        return tuple(d.permute(2, 0, 1, 3) for d in grads)

    return out.permute(2, 0, 1, 3), stored.view(*shape[:3], 1).permute(2, 0, 1, 3), gradients


def attention_block(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> BlockResult:
    inputs = query, key, value
    if spec.mask is None and flash.takes(*inputs):
        lengths, causal = flash.sequences(*spec.bounds, query.device), spec.window == CAUSAL
        plain = not lengths.packed and (causal or spec.window == FULL)
        if plain and _torch_prefers_cudnn(inputs, causal, spec.dropout_p):
            return _cudnn(inputs, spec.scale, causal, spec.dropout_p)
        if flash.takes_window(spec.window, lengths):
            return _flash(inputs, lengths, spec)
    return portable.attention_block(*inputs, spec)
