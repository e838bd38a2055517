"""Open a checkpoint's tensors on this device, whichever one they were saved from."""

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from mindspeed_ext import device
from mindspeed_ext.patches.checkpoints.resharding import LOADERS
from mindspeed_ext.patches.checkpoints.saving import MODULE
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()
#: For devices other than the NPU, where torch_npu answers to its own name.
OFF_NPU = PatchSet()
_NPU_REBUILD = "torch_npu.utils.storage._rebuild_npu_tensor"
_loading = ContextVar("loading", default=False)


@PATCHES.wrap(
    *LOADERS,
    f"{MODULE}.load_checkpoint",
    f"{MODULE}.load_args_from_checkpoint",
    reason="Marks Megatron's loading, so that the program's other files open as before.",
)
def loading(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _loading.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _loading.reset(token)


@PATCHES.wrap(
    "torch.serialization.default_restore_location",
    reason="Small tensors, such as the loss scale, are saved with their device's name.",
    when=_loading.get,
)
def on_host(original: Callable[..., Any], storage: Any, location: str) -> Any:
    here = location.partition(":")[0] == device.current().name
    return original(storage, location if here else "cpu")


def _rebuild_on_host(storage: Any, *args: Any) -> Any:
    """The last argument is the NPU's memory format; the bytes are in the plain one."""
    import torch

    return torch._utils._rebuild_tensor_v2(storage, *args[:-1])


class _WithoutNpu(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_npu = f"{module}.{name}" == _NPU_REBUILD
        return _rebuild_on_host if is_npu else super().find_class(module, name)


@OFF_NPU.wrap(
    "torch.load",
    reason="torch_npu 2.7 saves tensors in a form that names one of its own functions.",
    when=_loading.get,
    aliases=False,
)
def without_torch_npu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    if kwargs.get("weights_only") is False:  # the caller's choice, which is kept either way
        module = SimpleNamespace(__name__="pickle", Unpickler=_WithoutNpu, load=pickle.load)
        return original(*args, **{"pickle_module": module, **kwargs})
    with torch.serialization.safe_globals([(_rebuild_on_host, _NPU_REBUILD)]):
        return original(*args, **kwargs)
