"""Ascend NPUs, through torch_npu and HCCL.

torch_npu's `transfer_to_npu` sends most CUDA calls to the NPU. The patches here cover the rest.
"""

import importlib
import warnings

from mindspeed_ext.device import Device
from mindspeed_ext.errors import ConfigError

_WAY_OUT = "Set MINDSPEED_EXT_DEVICE=cpu to run on the CPU on purpose."


def load() -> Device:
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # its check of the CANN folders raises a bare Exception
        raise ConfigError(f"torch_npu cannot be imported: {error}\n{_WAY_OUT}") from error
    if not torch_npu.npu.is_available():
        raise ConfigError(
            "torch_npu is installed but finds no usable NPU. Check `npu-smi info` and "
            f"ASCEND_RT_VISIBLE_DEVICES. {_WAY_OUT}"
        )
    # It prints a banner on every rank, and changes the process's warning filters for good.
    with warnings.catch_warnings(record=True):
        importlib.import_module("torch_npu.contrib.transfer_to_npu")

    from mindspeed_ext.device import tensor_types
    from mindspeed_ext.device.npu import hccl, profiler, runtime

    patches = (runtime.PATCHES, tensor_types.patches("npu"), hccl.PATCHES, profiler.PATCHES)
    return Device("npu", "hccl", patches)
