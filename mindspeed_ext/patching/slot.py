"""One patched attribute: what it held, and what stands there now."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from mindspeed_ext.patching.patch import Patch

ABSENT: Any = object()


def _layer(patch: Patch, inner: Callable[..., Any]) -> Callable[..., Any]:
    fn, when = patch.fn, patch.when
    leading = (inner,) if patch.mode == "wrap" else ()

    def layer(*args: Any, **kwargs: Any) -> Any:
        if when is None or when():
            return fn(*leading, *args, **kwargs)
        return inner(*args, **kwargs)

    layer.__wrapped__ = inner  # type: ignore[attr-defined]  # keeps the signature readable
    return layer


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    copy.__dict__ = dict(vars(function))  # without the `__wrapped__` that leads back
    return copy


def _forward(*args: Any, _patched: Any, **kwargs: Any) -> Any:
    return _patched(*args, **kwargs)


def _can_forward(value: Any) -> bool:
    """Whether `_forward`'s code can take the place of its own."""
    plain = isinstance(value, FunctionType) and not value.__closure__
    return plain and not inspect.isgeneratorfunction(value)


class Slot:
    """A function is swapped once, for a dispatcher, so references taken while it is patched
    follow every later change, undo included. Any other value is simply overwritten.

    With `in_place`, the function object itself calls the dispatcher too, for those who took it
    before it was patched, and the patches wrap a copy of it.
    """

    def __init__(self, owner: Any, name: str, aliases: bool, in_place: bool = False) -> None:
        self.owner, self.name = owner, name
        self.stored = inspect.getattr_static(owner, name, ABSENT)
        # Only functions and classes have aliases: `True` elsewhere is not this `True`.
        self.aliased = aliases and isinstance(owner, ModuleType) and callable(self.stored)
        self.inherited = name not in vars(owner)
        self.patches: list[Patch] = []
        self._descriptor = None
        self.original = self.stored
        if isinstance(self.stored, (staticmethod, classmethod)):
            self._descriptor, self.original = type(self.stored), self.stored.__func__
        self._in_place = in_place and self.aliased and _can_forward(self.stored)
        if self._in_place:
            self.original = _copy(self.stored)
        self.is_function = callable(self.original) and not isinstance(self.original, type)
        self.current = self.stored
        self._call = self.original
        self._dispatcher = self._make_dispatcher() if self.is_function else None

    def _make_dispatcher(self) -> Any:
        @functools.wraps(self.original)
        def dispatcher(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        for name in ("cache_clear", "cache_info"):
            if hasattr(self.original, name):
                setattr(dispatcher, name, getattr(self.original, name))
        return self._descriptor(dispatcher) if self._descriptor else dispatcher

    def holds(self, owner: Any, name: str, value: Any) -> bool:
        """Whether `owner.name`, which is `value`, is this slot or a re-export of it."""
        if owner is self.owner and name == self.name:
            return True
        return self.aliased and isinstance(owner, ModuleType) and value is self.current

    def install(self, patches: list[Patch]) -> tuple[Any, Any] | None:
        """Make `patches`, innermost first, the only ones here.

        Returns (old, new) if other modules may hold the old value under their own names.
        """
        self.patches = patches
        if self.is_function:
            self._call = functools.reduce(lambda inner, p: _layer(p, inner), patches, self.original)
        old = self.current
        if not patches:
            self.current = self.stored
        else:
            self.current = self._dispatcher if self.is_function else patches[0].fn
        if self.current is old:
            return None
        if self._in_place:
            self._redirect_stored(bool(patches))
        if not patches and self.stored is object.__new__:
            # Once a class has had its own, CPython passes the call's arguments on to this one.
            self.owner.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(cls))
        elif not patches and self.inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.current)
        return (old, self.current) if self.aliased else None

    def _redirect_stored(self, patched: bool) -> None:
        stored, copy = self.stored, self.original
        stored.__code__ = _forward.__code__ if patched else copy.__code__
        stored.__kwdefaults__ = {"_patched": self._dispatcher} if patched else copy.__kwdefaults__
        stored.__dict__ = vars(copy) | ({"__wrapped__": copy} if patched else {})
