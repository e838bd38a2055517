"""Keep tensors that are sent to CUDA, or pinned for it, on the CPU."""

from typing import Any

import torch
from torch.utils._device import _device_constructors

from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_REASON = 'Megatron and its scripts name the device "cuda".'
_FACTORIES = [
    *("tensor", "as_tensor", "arange", "linspace", "eye", "randperm", "tril_indices"),
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("Tensor.new_empty", "Tensor.new_zeros", "Tensor.new_ones", "Tensor.new_full"),
    *("Tensor.new_tensor", "randint_like", "empty_strided", "normal", "scalar_tensor"),
]

# `with torch.device(...)` knows factories by identity, from a cache. Fill it before they change.
_device_constructors()


def _redirect(device: Any) -> Any:
    if isinstance(device, torch.device):
        is_cuda = device.type == "cuda"
    else:
        is_cuda = type(device) is int or (isinstance(device, str) and device.startswith("cuda"))
    return "cpu" if is_cuda else device


@PATCHES.wrap(*(f"torch.{name}" for name in _FACTORIES), reason=_REASON, aliases=False)
def factory(original: Call, *args: Any, **kwargs: Any) -> torch.Tensor:
    if "device" in kwargs:
        kwargs["device"] = _redirect(kwargs["device"])
    kwargs.pop("pin_memory", None)
    return original(*args, **kwargs)


@PATCHES.wrap("torch.Tensor.to", "torch.nn.Module.to", reason=_REASON)
def to(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (_redirect(args[0]), *args[1:])
    return factory(original, self, *args, **kwargs)


@PATCHES.replace("torch.Tensor.cuda", "torch.Tensor.pin_memory", reason=_REASON)
def stay(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return self


@PATCHES.replace("torch.Tensor.record_stream", reason=_REASON)
def record_stream(self: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """No other stream can be using the tensor."""


for _name in ("FloatTensor", "LongTensor", "IntTensor"):
    PATCHES.replace(f"torch.cuda.{_name}", reason=_REASON, aliases=False)(getattr(torch, _name))
