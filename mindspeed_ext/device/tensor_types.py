"""Give a device's tensors the type names of CUDA tensors."""

from typing import Any

import torch

from mindspeed_ext.patching import Call, PatchSet


def patches(device_type: str) -> PatchSet:
    own = "torch." if device_type == "cpu" else f"torch.{device_type}."
    cuda = "torch.cuda."
    patch_set = PatchSet()

    @patch_set.wrap("torch.Tensor.type", reason="Optimizers compare it with `torch.cuda.*` names.")
    def tensor_type(
        original: Call, self: torch.Tensor, dtype: Any = None, *a: Any, **kw: Any
    ) -> Any:
        if dtype is None:
            name = original(self, None, *a, **kw)
            return cuda + name.removeprefix(own) if self.device.type == device_type else name
        if isinstance(dtype, str) and dtype.startswith(cuda):
            dtype = own + dtype.removeprefix(cuda)
        return original(self, dtype, *a, **kw)

    return patch_set
