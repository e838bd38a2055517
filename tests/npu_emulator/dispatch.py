"""Give each NPU operator its values: torch_npu runs it, and a CPU kernel fills in the results."""

import contextlib
import ctypes
import hashlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.npu_emulator import counts, demand, kernels, memory, placement

# These compute nothing, or only copy to the host.
_NO_VALUES = frozenset(
    """empty empty_strided empty_like new_empty new_empty_strided set_ resize_ record_stream
    is_pinned _pin_memory _local_scalar_dense lift_fresh detach detach_ _unsafe_view get_npu_format
    npu_format_cast _npu_format_cast is_set_to unsqueeze_ squeeze_ t_ transpose_ as_strided_
    _has_compatible_shallow_copy_type is_same_size""".split()  # noqa: SIM905
)
# torch_npu would read values that no kernel has written. Each counts as this launch and one wait.
_MODELLED = {
    **dict.fromkeys(("_unique2", "unique_consecutive", "unique_dim"), "aclnnUnique"),
    **dict.fromkeys(("equal", "allclose"), "aclnnEqual"),
    "bincount": "aclnnBincount",
    "repeat_interleave": "aclnnRepeatInterleave",
    "one_hot": "aclnnOneHot",
}
_RANDOM = ("npu_fusion_attention", "_npu_dropout")  # beside those that torch tags
_COPIES = ("copy_", "_to_copy", "_local_scalar_dense", "_foreach_copy_")
_DEVICE_TO_HOST = 2
_ITEM_SIZES = {0: 4, 1: 2, 2: 1, 3: 4, 4: 1, 6: 2, 9: 8, 11: 8, 12: 1, 27: 2}  # by aclDataType
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class _Running(threading.local):
    """The operator that this thread is in."""

    name, tensors, view_shape = None, (), None


_running = _Running()


def launch(kernel, operands, *_):
    kernel = ctypes.string_at(kernel).decode()
    if kernel == "aclnnConstantPadNd" and not _running.name:
        _pad_for_all_gather(memory.at(operands, 8, torch.int64).view(2, 4).tolist())
    else:
        _count_launch(kernel)


def _pad_for_all_gather(operands):
    """ProcessGroupHCCL aligns the input of a gather into a list without asking the dispatcher."""
    counts.add("launches", "all_gather (aclnnConstantPadNd)")
    spans = [
        memory.at(data + offset * _ITEM_SIZES[dtype], size * _ITEM_SIZES[dtype], torch.uint8)
        for data, offset, size, dtype in operands
    ]
    source, padded = sorted(spans, key=len)
    padded.zero_()[: len(source)] = source


def _count_launch(kernel):
    demand(_running.name, f"{kernel} was launched past the dispatcher, so it would get no values")
    counts.add("launches", f"{_running.name} ({kernel})")
    first = _running.tensors[0] if _running.tensors else None
    if unit := placement.slow_unit(kernel, getattr(first, "dtype", None)):
        _count_slow(unit)


def _count_slow(unit):
    counts.add_slow(f"{_running.name} ({unit})", max(map(torch.numel, _running.tensors), default=0))


def aclrtMemcpy(size, direction, *_):
    """An operator that fetches a whole operand is one that torch_npu leaves to the CPU."""
    is_copy = _running.name is None or _running.name in _COPIES
    if direction & 3 == _DEVICE_TO_HOST and not is_copy and size > 8:
        _count_slow("host")


def aclGetViewShape(tensor, dimensions, rank, *_):
    """torch_npu asks for the shape of a result that depends on the data, and frees the answer."""
    shape = _running.view_shape
    address = _libc.malloc(8 * len(shape))
    (ctypes.c_long * len(shape)).from_address(address)[:] = shape
    ctypes.c_long.from_address(dimensions).value = address
    ctypes.c_long.from_address(rank).value = len(shape)


def _view_shape(name, args, expected):
    """What the `nonzero` or `masked_select` inside this operator will find."""
    if name.startswith(("index", "_index_put")) and isinstance(args[1], list):
        for index in args[1]:
            if index is not None and index.dtype == torch.bool:
                return list(memory.on_cpu(index).nonzero().T.shape)
    return list(expected.shape) if isinstance(expected, torch.Tensor) else None


def _written(func, args, kwargs):
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    changed = [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]
    return [leaf for leaf in tree_leaves(changed) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _draws_of(kwargs):
    """The CPU draws as a function of the NPU generator's state, which torch_npu then advances."""
    generator = kwargs.get("generator") or torch.npu.default_generators[torch.npu.current_device()]
    digest = hashlib.blake2b(generator.get_state().numpy().tobytes(), digest_size=4).digest()
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(int.from_bytes(digest, "little"))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _upload(value):
    if not isinstance(value, torch.Tensor):
        return value
    out = memory.empty(value.shape, dtype=value.dtype, device="npu")
    memory.on_cpu(out).copy_(value)
    return out


def _fill(name, out, expected):
    for got, want in zip(tree_leaves(out), tree_leaves(expected), strict=False):
        if torch.is_tensor(got) and torch.is_tensor(want) and got.numel() and want.numel():
            sizes = f"{list(got.shape)} on the NPU and {list(want.shape)} on the CPU"
            demand(got.numel() == want.numel(), f"{name} gives {sizes}")
            memory.on_cpu(got).copy_(want.reshape(got.shape))


def _compute(func, name, args, kwargs):
    # The CPU goes first and works on copies, since torch_npu's own copies do move data.
    written = _written(func, args, kwargs)
    copies = {id(tensor): memory.on_cpu(tensor).clone() for tensor in written}
    cpu_args, cpu_kwargs = tree_map(lambda x: copies.get(id(x), memory.on_cpu(x)), (args, kwargs))
    cpu_kwargs.pop("pin_memory", None)
    draws = name in _RANDOM or torch.Tag.nondeterministic_seeded in func.tags
    with _draws_of(kwargs) if draws else contextlib.nullcontext():
        expected = kernels.run(func, cpu_args, cpu_kwargs)

    if name in _MODELLED:
        _count_launch(_MODELLED[name])
        counts.add("synchronisations", "stream")
        return tree_map(_upload, expected)
    _running.view_shape = _view_shape(name, args, expected)
    out = func(*args, **kwargs)
    for tensor in written:
        memory.on_cpu(tensor).copy_(copies[id(tensor)])
    if not written:
        _fill(name, out, expected)
    # Attention also returns the seed of its dropout.
    return (*out[:4], *expected[4:]) if name == "npu_fusion_attention" else out


def _npu_tensors(values):
    return [x for x in values if isinstance(x, torch.Tensor) and memory.is_on_npu(x)]


class Npu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(t.__name__ == "FakeTensor" for t in types) or torch._guards.active_fake_mode():
            return func(*args, **kwargs)
        if any(t not in (torch.Tensor, torch.nn.Parameter) for t in types):
            return NotImplemented
        leaves = [leaf for leaf in tree_leaves((args, kwargs)) if memory.is_on_npu(leaf)]
        if not leaves:
            return func(*args, **kwargs)
        name, tensors = func._schema.name.split("::")[1], _npu_tensors(leaves)
        if func.namespace in ("c10d", "npu_custom_dist"):
            return self._communicate(func, args, kwargs)
        _running.name, _running.tensors = name, tensors
        try:
            plain = func.is_view or name in _NO_VALUES
            out = func(*args, **kwargs) if plain else _compute(func, name, args, kwargs)
        finally:
            _running.name, _running.tensors = None, ()
        counts.add_results(name, tensors, _npu_tensors(tree_leaves(out)))
        return out

    def _communicate(self, func, args, kwargs):
        key = torch._C.DispatchKey.PrivateUse1
        if not func.has_kernel_for_dispatch_key(key):
            key = torch._C.DispatchKey.CompositeExplicitAutograd
        with active():  # ProcessGroupHCCL's own casts and copies need values too
            return func._op_dk(key, *args, **kwargs)


_MODE = Npu()


@contextlib.contextmanager
def active():
    """Emulate in this thread. Not `with Npu()`, which would tell every thread of a mode."""
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
