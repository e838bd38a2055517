"""While a checkpoint is read, pickles build only known data, and their tensors open here."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any

import torch

from mindspeed_ext import device
from mindspeed_ext.checkpoints import unpickling
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import holding, swapped

PATCHES = PatchSet()
#: The program's other files, and its other threads, unpickle as before.
_restricted = ContextVar("restricted", default=False)


@contextmanager
def restricted() -> Iterator[None]:
    """torch reads `.metadata`, and Transformer Engine its `_extra_state`, with plain pickle."""
    if _restricted.get():
        yield
        return
    plain_load, plain_loads = pickle.load, pickle.loads
    load_script: Any = getattr(torch.jit, "load", None)  # newer releases have dropped it

    def load(file: IO[bytes], **options: Any) -> Any:
        return (unpickling.load if _restricted.get() else plain_load)(file, **options)

    def loads(data: bytes, **options: Any) -> Any:
        if _restricted.get():
            return unpickling.load(io.BytesIO(data), **options)
        return plain_loads(data, **options)

    def refuse_script(*args: Any, **kwargs: Any) -> Any:
        if _restricted.get():  # `torch.load` hands such an archive on
            raise ConfigError("it is a TorchScript program, and loading runs no code")
        return load_script(*args, **kwargs)

    scripts = {"load": refuse_script} if load_script else {}
    with (
        swapped(pickle, load=load, loads=loads),
        swapped(torch.jit, **scripts),
        holding(_restricted, True),
    ):
        yield


@PATCHES.wrap(
    "torch.load",
    reason="Megatron and torch unpickle parts of a checkpoint freely, which runs the code in them.",
    when=_restricted.get,
    aliases=False,
)
def load_known_data(original: Call, *args: Any, **kwargs: Any) -> Any:
    """Where torch's own restricted reader is asked for, it stays."""
    forced = os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD") in ("1", "y", "yes", "true")
    if kwargs.get("weights_only") or forced:
        with torch.serialization.safe_globals([(v, k) for k, v in unpickling.TORCH_NPU.items()]):
            return original(*args, **kwargs)
    call = bind(original, args, kwargs)
    call.arguments.update(pickle_module=unpickling, weights_only=False)
    return original(*call.args, **call.kwargs)


@PATCHES.replace(
    "megatron.core.safe_globals.safe_load_from_bytes",
    reason="Newer torch refuses `weights_only` for the form in which ranks exchange tensors.",
    since="0.17.1",
)
def load_storage(data: bytes) -> Any:
    return unpickling.storage_from_bytes(data)


@PATCHES.wrap(
    "torch.serialization.default_restore_location",
    reason="Small tensors, such as the loss scale, are saved with their device's name.",
    when=_restricted.get,
)
def restore_on_host(original: Call, storage: Any, location: str, *args: Any, **kwargs: Any) -> Any:
    is_our_device = location.partition(":")[0] == device.current().name
    return original(storage, location if is_our_device else "cpu", *args, **kwargs)
