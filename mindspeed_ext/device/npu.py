"""Ascend NPUs, through torch_npu and HCCL."""

import importlib

from mindspeed_ext.device import tensor_types
from mindspeed_ext.device.base import Device
from mindspeed_ext.errors import ConfigError

_WAY_OUT = "Set MINDSPEED_EXT_DEVICE=cpu to run on the CPU on purpose."


def load() -> Device:
    try:
        torch_npu = importlib.import_module("torch_npu")
    except (ImportError, RuntimeError, OSError) as error:
        raise ConfigError(f"torch_npu cannot be imported: {error}\n{_WAY_OUT}") from error
    if not torch_npu.npu.is_available():
        raise ConfigError(f"torch_npu is installed but finds no usable NPU. {_WAY_OUT}")
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    return Device("npu", "hccl", (tensor_types.patches("npu"),))
