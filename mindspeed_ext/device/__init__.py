"""Choose the device. All that differs between NPU, CPU and CUDA lives in this package."""

import functools
import importlib
import importlib.util
import os
from dataclasses import dataclass

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import PatchSet

VARIABLE = "MINDSPEED_EXT_DEVICE"
NAMES = ("npu", "cpu", "cuda")


@dataclass(frozen=True)
class Device:
    name: str
    #: The torch.distributed backend for tensors on this device.
    backend: str
    #: What makes code that was written for CUDA run here.
    patches: tuple[PatchSet, ...] = ()


@functools.cache
def current() -> Device:
    """The device named by MINDSPEED_EXT_DEVICE; otherwise NPU, CUDA or CPU, in that order.

    An installed torch_npu means NPU, usable or not: a cluster job must not slide onto the CPU.
    """
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in NAMES:
        raise ConfigError(f"{VARIABLE}={name!r} names no device; use one of {', '.join(NAMES)}")
    if importlib.util.find_spec("torch_npu"):
        # Otherwise `import torch` loads torch_npu, and fails obscurely where CANN is missing.
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        name = name or "npu"
    if not name:
        import torch

        name = "cuda" if torch.cuda.is_available() else "cpu"
    return importlib.import_module(f"{__name__}.{name}").load()


def usable(package: str) -> bool:
    """Whether a CUDA-only package is installed and the device is CUDA."""
    return current().name == "cuda" and importlib.util.find_spec(package) is not None
