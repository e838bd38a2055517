"""Find an operator's CPU kernel, and hand it the arguments by their names in the real schema."""

import collections
import contextlib
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from tests.npu_emulator import demand

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# These accumulate in fp32, as on an NPU. In half precision, most CPUs are also far slower.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "matmul_backward", "linear_backward")

KERNELS = {}
_records = []


def demand_floats(*tensors, dtypes=FLOATS):
    demand(tensors[0].dtype in dtypes, f"dtype must be one of {dtypes}")
    demand(len({t.dtype for t in tensors}) == 1, "dtypes must match")
    demand(all(t.numel() for t in tensors), "tensors must not be empty")


def kernel(*names, options=""):
    """Serve `names` with `fn(arguments)`. Optional arguments outside `options` keep defaults."""

    def register(fn):
        KERNELS.update(dict.fromkeys(names, (fn, options.split())))
        return fn

    return register


@contextlib.contextmanager
def recorded():
    """The arguments of each call of one of torch_npu's own operators, by the operator's name."""
    _records.append(calls := collections.defaultdict(list))
    try:
        yield calls
    finally:
        _records.remove(calls)


def _by_name(func, options, args, kwargs):
    formals = func._schema.arguments
    values = {formal.name: formal.default_value for formal in formals}
    values |= dict(zip(values, args, strict=False)) | kwargs
    for formal in formals:
        if formal.has_default_value() and formal.name not in options:
            value = values[formal.name]
            # The wheel's autograd passes an empty tensor for one that is absent.
            unchanged = (
                not value.numel() if torch.is_tensor(value) else value == formal.default_value
            )
            demand(unchanged, f"the emulator does not model {formal.name} of {func}")
    return SimpleNamespace(**values)


def _widened(tensor):
    return tensor.float() if tensor.dtype in FLOATS else tensor


def run(func, args, kwargs):
    name = func._schema.name.split("::")[1]
    if name in _PRODUCTS and "out" not in kwargs:
        operands = {x.dtype for x in args if torch.is_tensor(x)}
        demand(len(operands) == 1 or name.endswith("backward"), f"{name}: dtypes must match")
        args = tree_map_only(torch.Tensor, _widened, args)
    if name == "native_layer_norm_backward":  # torch_npu keeps its statistics in fp32
        args = tree_map_only(torch.Tensor, _widened, args)
    if name not in KERNELS:
        return func(*args, **kwargs)
    fn, options = KERNELS[name]
    arguments = _by_name(func, options, args, kwargs)
    if func.namespace == "npu" and fn.__module__.rpartition(".")[2] != "basic":
        for calls in _records:
            calls[name].append(arguments)
    return fn(arguments)
