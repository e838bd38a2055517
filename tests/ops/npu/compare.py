"""Run an op on the emulated NPU and on the CPU, and compare the results and the gradients."""

import torch

from tests.npu_emulator import kernels

TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def _run(device, fn, inputs, options):
    leaves = [tensor.detach().to(device, copy=True).requires_grad_() for tensor in inputs]
    out = fn(*leaves, **{n: x.to(device) if torch.is_tensor(x) else x for n, x in options.items()})
    weights = torch.randn(out.shape, generator=torch.default_generator.manual_seed(1))
    upstream = weights.to(out.dtype).to(device)
    return out, *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)


def assert_near(got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert (got.cpu() - want).double().norm() <= tolerance * (want.double().norm() + 1)


def both_devices(fn, *inputs, **options):
    """Check `fn(*inputs, **options)`; return the calls that reached torch_npu's own operators."""
    with kernels.recorded() as calls:
        results = _run("npu", fn, inputs, options)
    for got, want in zip(results, _run("cpu", fn, inputs, options), strict=True):
        assert_near(got, want, TOLERANCE[inputs[0].dtype])
    return calls
