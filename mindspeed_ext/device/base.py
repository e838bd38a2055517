"""What the rest of the package knows about a device."""

from dataclasses import dataclass

from mindspeed_ext.patching import PatchSet


@dataclass(frozen=True)
class Device:
    name: str
    #: The torch.distributed backend for tensors on this device.
    backend: str
    #: What makes code that was written for CUDA run here.
    patches: tuple[PatchSet, ...] = ()
