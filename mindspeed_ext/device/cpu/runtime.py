"""`torch.cuda`'s devices, streams, generators and memory figures, answered by the CPU.

`torch.cuda.is_available()` is False, so libraries that ask first take their own CPU path.
"""

import contextlib
import os
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()


def _answer(value: Any, *names: str, reason: str) -> None:
    PATCHES.replace(*_cuda(*names), reason=reason)(lambda *args, **kwargs: value)


def _cuda(*names: str) -> list[str]:
    return [f"torch.cuda.{name}" for name in names]


_ONE_DEVICE = "The CPU is each rank's one device."
_answer(0, "current_device", reason=_ONE_DEVICE)
_answer(1, "device_count", reason=_ONE_DEVICE)
_answer(None, "set_device", "_lazy_init", reason=_ONE_DEVICE)
_answer(False, "is_available", reason=_ONE_DEVICE)
_answer((0, 0), "get_device_capability", reason=_ONE_DEVICE)
_answer(
    SimpleNamespace(
        name="CPU",
        major=0,
        minor=0,
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        multi_processor_count=os.cpu_count(),
    ),
    "get_device_properties",
    reason=_ONE_DEVICE,
)


class Event:
    """Work on the CPU has finished when its call returns; an event only keeps the time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...
    def synchronize(self) -> None: ...


class Stream(contextlib.nullcontext[None]):
    """There is never anything to wait for."""

    device = torch.device("cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None: ...
    def wait_stream(self, stream: "Stream") -> None: ...
    def synchronize(self) -> None: ...


_IN_ORDER = "The CPU runs work in order, at once."
PATCHES.replace("torch.cuda.Stream", reason=_IN_ORDER, aliases=False)(Stream)
PATCHES.replace("torch.cuda.Event", reason=_IN_ORDER, aliases=False)(Event)
_answer(Stream(), "current_stream", "default_stream", "stream", reason=_IN_ORDER)
_answer(None, "synchronize", "set_stream", reason=_IN_ORDER)
_answer(False, "is_current_stream_capturing", reason=_IN_ORDER)
_answer(None, "nvtx.range_push", "nvtx.range_pop", reason="NVTX ranges need a CUDA build.")

_RNG = "Dropout on the CPU draws from the CPU's generator."
PATCHES.replace("torch.cuda.default_generators", reason=_RNG)(
    defaultdict(lambda: torch.default_generator)
)


@PATCHES.replace("torch.cuda._lazy_call", reason=_RNG)
def call_now(callback: Callable[[], None], **kwargs: Any) -> None:
    callback()


_MEMORY = "Memory reports show the process's peak resident size."
_answer(None, "empty_cache", "reset_peak_memory_stats", reason=_MEMORY)


@PATCHES.replace(
    *_cuda("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    "torch.cuda.device_memory_used",
    reason=_MEMORY,
)
def peak_bytes(*args: Any, **kwargs: Any) -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@PATCHES.replace("torch.cuda.memory_stats", reason=_MEMORY)
def memory_stats(*args: Any, **kwargs: Any) -> dict[str, int]:
    sizes = {
        f"{kind}_bytes.all.{moment}": peak_bytes()
        for kind in ("allocated", "reserved")
        for moment in ("current", "peak")
    }
    return defaultdict(int, sizes)
