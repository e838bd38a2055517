"""The parts of `torch.cuda` that `transfer_to_npu` leaves on CUDA, or answers with None."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_npu import _C, npu

from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()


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
    """Asks the device only for what it can answer.

    Megatron asks for a property of GPUs while it is imported. Asking starts NPU 0, on which every
    rank would then hold a context.
    """

    major, minor = _CAPABILITY

    def __init__(self, ask: Callable[[], Any]) -> None:
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        getattr(_C._NPUDeviceProperties, name)
        return getattr(self._ask(), name)

    def __repr__(self) -> str:
        return repr(self._ask())


@PATCHES.wrap("torch.cuda.get_device_properties", reason=_NO_CAPABILITY, aliases=False)
def device_properties(original: Call, device: Any = None, *args: Any, **kwargs: Any) -> _Properties:
    return _Properties(lambda: original(device, *args, **kwargs))


@PATCHES.replace("torch.cuda.device_memory_used", reason="torch would ask NVIDIA's driver.")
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
def compile_eagerly(original: Call, model: Call | None = None, *args: Any, **options: Any) -> Any:
    if options.get("backend", "inductor") != "inductor":
        return original(model, *args, **options)
    return (lambda fn: fn) if model is None else model


@PATCHES.wrap(
    "torch.load",
    reason='`transfer_to_npu` turns "cuda" in a positional file name into "npu", and torch_npu '
    "2.7.1 maps only a file that is named by a string.",
)
def load(original: Call, f: Any, *args: Any, **kwargs: Any) -> Any:
    by_name = dict(zip(("map_location", "pickle_module"), args, strict=False))
    return original(f=os.fspath(f) if isinstance(f, os.PathLike) else f, **by_name, **kwargs)


@PATCHES.wrap(
    "torchdata.stateful_dataloader.stateful_dataloader._StatefulMultiProcessingDataLoaderIter"
    ".__init__",
    reason="torch_npu prepares for the fork of workers only in torch's own loader.",
)
def start_workers(original: Call, *args: Any, **kwargs: Any) -> None:
    npu.synchronize()  # A child must not inherit launches that are still queued.
    _C._npu_set_thread_affinity(-1, -1)  # Nor the few cores that CPU_AFFINITY_CONF gave it.
    try:
        original(*args, **kwargs)
    finally:
        _C._npu_reset_thread_affinity()
