"""The operators through which torch_npu casts, multiplies and drops."""

import numpy as np
import torch

from tests.npu_emulator.kernels.registry import kernel


@kernel(
    *(f"{start}npu_dtype_cast{end}" for start in ("", "_") for end in ("", "_backward")),
    options="input_dtype grad_dtype",
)
def cast(a):
    return next(iter(vars(a).values())).to(a.dtype)


@kernel("matmul_backward")
def matmul_backward(a):
    grad, *operands, wanted = vars(a).values()
    # Autograd's keys are off inside a dispatch mode, so the products are written out.
    left, right = operands
    if right.dim() == 1:
        grad, right = grad.unsqueeze(-1), right.unsqueeze(-1)
    if left.dim() == 1:
        grad, left = grad.unsqueeze(-2), left.unsqueeze(0)
    return (
        (grad @ right.mT).sum_to_size(left.shape) if wanted[0] else None,
        (left.mT @ grad).sum_to_size(right.shape) if wanted[1] else None,
    )


@kernel("linear_backward", "npu_linear_backward")
def linear_backward(a):
    grad = a.grad_output if hasattr(a, "grad_output") else a.grad
    x = a.input if hasattr(a, "input") else a.self
    rows = grad.reshape(-1, grad.shape[-1])
    return grad @ a.weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)


@kernel("repeat_interleave_backward_int", options="dim")
def repeat_interleave_backward(a):
    dim = 0 if a.dim is None else a.dim % a.grad.dim()
    return a.grad.unflatten(dim, (-1, a.repeats)).sum(dim + 1)


def _dropped(x, p):
    """The mask holds a bit an element, padded to a multiple of 128."""
    kept = torch.rand(x.numel() + -x.numel() % 128) >= p
    bits = torch.from_numpy(np.packbits(kept.numpy()))
    return _scaled(x, bits, 1 / (1 - p) if p < 1 else 0), bits


def _scaled(x, bits, scale):
    kept = torch.from_numpy(np.unpackbits(bits.numpy(), count=x.numel()))
    return x * kept.view(x.shape) * scale


@kernel("_npu_dropout")
def npu_dropout(a):
    return _dropped(a.input, a.p)


@kernel("npu_dropout_backward")
def npu_dropout_backward(a):
    return _scaled(a.grad_output, a.mask, 1 / (1 - a.p))


@kernel("native_dropout")
def native_dropout(a):
    return _dropped(a.input, a.p)


@kernel("native_dropout_backward")
def native_dropout_backward(a):
    return _scaled(a.grad_output, a.mask, a.scale)
