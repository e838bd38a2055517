"""The CPU, with gloo, in CUDA's place."""

from mindspeed_ext.device import Device, tensor_types
from mindspeed_ext.device.cpu import gloo, runtime, tensors


def load() -> Device:
    patches = (runtime.PATCHES, tensors.PATCHES, tensor_types.patches("cpu"), gloo.PATCHES)
    return Device("cpu", "gloo", patches)
