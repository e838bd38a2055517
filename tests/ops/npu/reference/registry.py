"""Register reference kernels and their derivatives under torch_npu's schemas."""

import collections
import functools
from types import SimpleNamespace

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
npu = torch.ops.npu

KERNELS = {}
_derivatives = {}


class Violation(Exception):
    """A call that torch_npu's documentation rules out."""


def demand(condition, rule):
    if not condition:
        raise Violation(rule)


def demand_floats(*tensors, dtypes=FLOATS):
    demand(tensors[0].dtype in dtypes, f"dtype must be one of {dtypes}")
    demand(len({t.dtype for t in tensors}) == 1, "dtypes must match")
    demand(all(t.numel() for t in tensors), "tensors must not be empty")


def kernel(name, *, options=""):
    """Serve `name` with `fn(arguments)`. Optional arguments outside `options` keep defaults."""

    def register(fn):
        KERNELS[name] = (fn, options.split())
        return fn

    return register


def derivative(name):
    """`fn(arguments, outputs, grad)` gives the gradients of the operator's first arguments."""

    def register(fn):
        _derivatives[name] = fn
        return fn

    return register


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(npu, packet), overload or "default")


def _bind(name, args, kwargs):
    formals = _overload(name)._schema.arguments
    values = {formal.name: formal.default_value for formal in formals}
    values |= dict(zip(values, args, strict=False)) | kwargs
    for formal in formals:
        if formal.has_default_value() and formal.name not in KERNELS[name][1]:
            value = values[formal.name]
            unchanged = not torch.is_tensor(value) and value == formal.default_value
            demand(unchanged, f"the reference does not model {formal.name}")
    return SimpleNamespace(**values)


def _compute(name, calls, *args, **kwargs):
    arguments = _bind(name, args, kwargs)
    calls[name].append(arguments)
    return KERNELS[name][0](arguments)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, name, kwargs, *args):
        with torch._C._AutoDispatchBelowAutograd():
            outputs = _overload(name)(*args, **kwargs)
        ctx.name, ctx.arguments, ctx.count = name, _bind(name, args, kwargs), len(args)
        ctx.outputs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
        return outputs

    @staticmethod
    def backward(ctx, grad, *unused):
        grads = _derivatives[ctx.name](ctx.arguments, ctx.outputs, grad)
        return None, None, *grads, *[None] * (ctx.count - len(grads))


def _track(name, *args, **kwargs):
    return _Differentiable.apply(name, kwargs, *args)


@functools.cache
def _library():
    library, calls = torch.library.Library("npu", "IMPL"), collections.defaultdict(list)
    for name in KERNELS:
        library.impl(name, functools.partial(_compute, name, calls), "CPU")
    for name in _derivatives:
        on_npu = torch._C._dispatch_has_kernel_for_dispatch_key(
            f"npu::{name}", "AutogradPrivateUse1"
        )
        assert on_npu, f"{name} has no autograd formula on an NPU"
        library.impl(name, functools.partial(_track, name), "AutogradCPU")
    return library, calls


def install():
    """Register the kernels. Returns an emptied record: each operator's calls' arguments."""
    calls = _library()[1]
    calls.clear()
    return calls
