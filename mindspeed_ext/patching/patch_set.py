"""Declare a module's patches with decorators, and read a wrapped call's arguments by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from mindspeed_ext.patching.manager import PatchManager
from mindspeed_ext.patching.patch import Mode, PatchError

T = TypeVar("T")
#: What a wrapper gets first: the function that it wraps.
Call = Callable[..., Any]


class PatchSet:
    """Patches declared at import, for a feature to register. Options are `register_patch`'s,
    and `moved={release: target}` for a target that has another name from that release on.
    """

    def __init__(self) -> None:
        self._declared: list[tuple[str, Any, Mode, dict[str, Any]]] = []

    def wrap(self, *targets: str, reason: str, **options: Any) -> Callable[[T], T]:
        return self._declare(targets, "wrap", {"reason": reason, **options})

    def replace(self, *targets: str, reason: str, **options: Any) -> Callable[[T], T]:
        return self._declare(targets, "replace", {"reason": reason, **options})

    def require(self, *targets: str, reason: str, **options: Any) -> None:
        self._declare(targets, "require", {"reason": reason, **options})(None)

    def register(self, patch_manager: PatchManager, **defaults: Any) -> None:
        """Register them all; `defaults` supplies options, such as `when`, that they lack."""
        for target, fn, mode, options in self._declared:
            patch_manager.register_patch(target, fn, mode=mode, **{**defaults, **options})

    def _declare(
        self, targets: tuple[str, ...], mode: Mode, options: dict[str, Any]
    ) -> Callable[[T], T]:
        moved = options.pop("moved", {})
        if moved and len(targets) > 1:
            raise PatchError(f"`moved` follows one target, not {targets}")
        places = [(target, options) for target in targets]
        for release, successor in moved.items():
            target, earlier = places.pop()
            places.append((target, earlier | {"until": release}))
            places.append((successor, options | {"since": release}))

        def declare(fn: T) -> T:
            self._declared += [(target, fn, mode, own) for target, own in places]
            return fn

        return declare


def bind(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """A call's arguments by name, defaults included, against the installed signature.

    Read or change `.arguments[name]`, then call `original(*call.args, **call.kwargs)`.
    """
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    return call
