"""The parts of `torch.cuda` that `transfer_to_npu` leaves on CUDA, or answers with None."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_npu import npu

from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()
Call = Callable[..., Any]


class _Generators(Sequence[torch.Generator]):
    """torch_npu's default generators, which exist only once the device is initialised."""

    def __getitem__(self, index: Any) -> Any:
        npu.init()
        return npu.default_generators[index]

    def __len__(self) -> int:
        return int(npu.device_count())


_RNG = "Megatron's RNG tracker would queue its state changes for a CUDA that never starts."
PATCHES.replace("torch.cuda._lazy_call", reason=_RNG)(npu._lazy_call)
PATCHES.replace("torch.cuda._lazy_init", reason=_RNG)(npu._lazy_init)
PATCHES.replace("torch.cuda.default_generators", reason=_RNG)(_Generators())

#: That of the first GPUs with bf16, which is what Megatron's checks ask about.
_CAPABILITY = (8, 0)
_NO_CAPABILITY = "Megatron compares the compute capability, which torch_npu gives as None."


@PATCHES.replace("torch.cuda.get_device_capability", reason=_NO_CAPABILITY, aliases=False)
def device_capability(device: Any = None) -> tuple[int, int]:
    return _CAPABILITY


class _Properties:
    major, minor = _CAPABILITY

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __repr__(self) -> str:
        return repr(self._own)


@PATCHES.wrap("torch.cuda.get_device_properties", reason=_NO_CAPABILITY, aliases=False)
def device_properties(original: Call, device: Any = None) -> _Properties:
    return _Properties(original(device))


@PATCHES.replace("torch.cuda.device_memory_used", reason="It would ask NVIDIA's driver.")
def device_memory_used(device: Any = None) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return total - free


@PATCHES.replace(
    *(f"torch.cuda.{name}" for name in ("temperature", "power_draw", "clock_rate")),
    reason="The straggler log reads these sensors. torch_npu has none, so it shows 0.",
)
def no_sensor(device: Any = None) -> int:
    return 0


@PATCHES.wrap("torch.cuda.Stream.priority_range", reason="torch_npu raises; it has one priority.")
def priority_range(original: Call, *args: Any) -> tuple[int, int]:
    return 0, 0


@PATCHES.wrap("torch.compile", reason="The default backend writes kernels for CUDA and the CPU.")
def compile_eagerly(original: Call, model: Call | None = None, **options: Any) -> Any:
    if options.get("backend", "inductor") != "inductor":
        return original(model, **options)
    return (lambda fn: fn) if model is None else model


@PATCHES.wrap("torch.load", reason='`transfer_to_npu` turns "cuda" in a file name into "npu".')
def load(original: Call, f: Any, *args: Any, **kwargs: Any) -> Any:
    return original(Path(f) if isinstance(f, str) else f, *args, **kwargs)
