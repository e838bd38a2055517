"""Find what a dotted name refers to, without importing it."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from itertools import accumulate, islice
from types import ModuleType
from typing import Any


class MissingTarget(LookupError):
    """The name cannot come to exist through any later import."""


def prefixes(target: str) -> list[str]:
    """Every name that could be the module of `target`, shortest first."""
    return list(accumulate(target.split(".")[:-1], "{}.{}".format))


def is_imported(name: str) -> bool:
    return sys.modules.get(name) is not None


def is_installed(name: str) -> bool:
    """Whether module `name` can be imported. This imports its parents."""
    return is_imported(name) or importlib.util.find_spec(name) is not None


def find_owner(target: str, just_run: str | None = None) -> Any:
    """The module or class that holds `target`, or None until its module has been imported.

    `just_run` names a module whose code has finished although its import has not returned.
    """
    names = prefixes(target)
    depth = max((i + 1 for i, name in enumerate(names) if is_imported(name)), default=0)
    if depth == 0:
        spec = importlib.util.find_spec(names[0])
        if spec is None:
            raise MissingTarget(f"there is no module {names[0]}")
        if spec.origin is not None:
            return None
        importlib.import_module(names[0])  # a namespace package runs no code, and so no hook
        depth = 1
    owner: Any = sys.modules[names[depth - 1]]
    if names[depth - 1] != just_run and getattr(owner.__spec__, "_initializing", False):
        return None
    if depth < len(names) and "__path__" in vars(owner) and importlib.util.find_spec(names[depth]):
        return None
    for name in names[depth:]:
        try:
            owner = getattr(owner, name.rpartition(".")[2])
        except AttributeError:
            raise MissingTarget(f"there is no {name}") from None
    return owner


def has_attribute(owner: Any, name: str) -> bool:
    """An attribute of a class's instances counts, if it is annotated or a constructor names it."""
    if hasattr(owner, name) or name in getattr(owner, "__annotations__", ()):
        return True
    constructors = (inspect.unwrap(base.__init__) for base in getattr(owner, "__mro__", ()))
    return any(name in fn.__code__.co_names for fn in constructors if inspect.isfunction(fn))


def modules_since(name: str | None) -> Iterable[ModuleType]:
    """Modules that can hold an alias into module `name`, which has just run; all, for None.

    Only those imported while it ran can, and they follow it in `sys.modules`.
    """
    start = list(sys.modules).index(name) if name in sys.modules else 0
    return [m for m in islice(list(sys.modules.values()), start, None) if isinstance(m, ModuleType)]


def rebind(changes: list[tuple[Any, Any]], modules: Iterable[ModuleType]) -> None:
    """For each (old, new), point every global that holds old at new, whatever its name.

    A class keeps its name in the module that defines it, where `super(Name, self)`, pickle and
    its replacement may need it.
    """
    new_by_id = {id(old): new for old, new in changes}
    ids = set(new_by_id)
    for module in modules:
        # Not vars(): any attribute access would load a lazily loaded module.
        names = object.__getattribute__(module, "__dict__")
        if not ids.isdisjoint(map(id, names.values())):
            for key, old in list(names.items()):
                if id(old) in ids and not _is_class_of(old, module):
                    names[key] = new_by_id[id(old)]


def _is_class_of(value: Any, module: ModuleType) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__
