"""Undo what Megatron did while it was imported, where that came before the adaptor."""

import inspect
import sys
from typing import Any

from mindspeed_ext.device import usable
from mindspeed_ext.patching import targets

_COMPILED = "_torchdynamo_orig_callable"


def _eager(value: Any) -> Any:
    """The function that `torch.compile` made `value` from, or None."""
    if isinstance(value, staticmethod | classmethod):
        inner = _eager(value.__func__)
        return inner and type(value)(inner)
    if type(value) is not type(_eager) or _COMPILED not in vars(value):
        return None
    return inspect.unwrap(value, stop=lambda fn: not hasattr(fn, _COMPILED))


def drop_compilation() -> None:
    """Leave Megatron's functions as its `jit_fuser` leaves them once it is patched."""
    if not targets.is_imported("megatron.core") or usable("triton"):
        return
    changes = []
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and module is not None:
            for value in list(vars(module).values()):
                if eager := _eager(value):
                    changes.append((value, eager))
                elif issubclass(type(value), type) and value.__module__ == name:
                    _drop_in_class(value)
    targets.rebind(changes, targets.modules_since(None))


def _drop_in_class(cls: type) -> None:
    for name, value in list(vars(cls).items()):
        if eager := _eager(value):
            setattr(cls, name, eager)
