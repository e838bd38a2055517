"""Run an op on both bodies and compare the results and the gradients."""

import torch

from mindspeed_ext import ops
from tests.ops.npu import reference

TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def _run(body, fn, inputs):
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    with ops.use_body(body):
        out = fn(*leaves)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        grads = torch.autograd.grad(out, leaves, weights.to(out.dtype), materialize_grads=True)
    return out, *grads


def assert_near(got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert (got - want).double().norm() <= tolerance * (want.double().norm() + 1)


def both_bodies(fn, *inputs):
    """Check `fn(*inputs)`; return the record of the calls that reached torch_npu's operators."""
    calls = reference.install()
    for got, want in zip(_run("npu", fn, inputs), _run("portable", fn, inputs), strict=True):
        assert_near(got, want, TOLERANCE[inputs[0].dtype])
    return calls
