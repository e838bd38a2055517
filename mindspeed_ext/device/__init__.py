"""Choose the device. All that differs between NPU, CPU and CUDA lives in this package."""

import functools
import importlib
import importlib.util
import os

from mindspeed_ext.device.base import Device
from mindspeed_ext.errors import ConfigError

__all__ = ["NAMES", "VARIABLE", "Device", "current"]

VARIABLE = "MINDSPEED_EXT_DEVICE"
NAMES = ("npu", "cpu", "cuda")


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
    device: Device = importlib.import_module(f"{__name__}.{name}").load()
    return device
