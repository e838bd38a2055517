"""Device memory, seen from the CPU."""

import ctypes

import torch

# Taken before `transfer_to_npu` wraps them.
empty, _frombuffer, _Generator, _device = (
    torch.empty,
    torch.frombuffer,
    torch.Generator,
    torch.device,
)


def at(address, size, dtype):
    """The `size` elements at `address`."""
    if not size:
        return empty(0, dtype=dtype)
    return _frombuffer((ctypes.c_char * (size * dtype.itemsize)).from_address(address), dtype=dtype)


def is_on_npu(value):
    device = value.device if isinstance(value, (torch.Tensor, _Generator)) else value
    return isinstance(device, _device) and device.type == "npu"


def is_generator(value):
    return isinstance(value, _Generator)


def on_cpu(value):
    """The CPU's form of an operator's argument. A tensor shares its memory."""
    if not is_on_npu(value):
        return value
    if not isinstance(value, torch.Tensor):
        return None if is_generator(value) else _device("cpu")
    if not value.numel():
        return empty(value.shape, dtype=value.dtype)
    span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    return at(value.data_ptr(), span, value.dtype).as_strided(value.shape, value.stride())
