"""Register patches, apply each once its module is imported, and undo them."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from types import ModuleType
from typing import Any, NoReturn, get_args

from wrapt.importer import register_post_import_hook

from mindspeed_ext.patching import targets
from mindspeed_ext.patching.patch import Mode, Patch, PatchError
from mindspeed_ext.patching.slot import ABSENT, Slot


class State(str, Enum):
    ACTIVE = "active"
    OFF = "off"  # installed; its condition is false under the current settings
    WAITING = "waiting for import"
    OTHER_RELEASE = "not for this release"
    NOT_INSTALLED = "package not installed"


class PatchManager:
    """Patches for one release of a library.

    Targets under an `optional` package are passed over while that package is not installed.
    Functions of its `package` that were imported before their patches are changed in place,
    because by then anything may hold them.
    """

    def __init__(
        self, library: str, version: str, optional: tuple[str, ...] = (), package: str = ""
    ) -> None:
        self.library, self.version = library, version
        self._optional, self._package = optional, package
        self._by_feature: dict[str, list[Patch]] = {}
        self._feature = "user"
        self._applied: list[Patch] = []
        self._slots: dict[str, Slot] = {}
        self._hooked: set[str] = set()
        self._present: set[str] = set()  # required names that have been found

    @property
    def patches(self) -> list[Patch]:
        """Every registered patch, by feature."""
        return [patch for patches in self._by_feature.values() for patch in patches]

    @contextmanager
    def feature(self, name: str) -> Iterator[None]:
        """Patches registered inside belong to `name`, in place of those it had."""
        outer, self._feature = self._feature, name
        self._by_feature[name] = []
        try:
            yield
        finally:
            self._feature = outer

    def register_patch(
        self,
        target: str,
        fn: Any,
        *,
        mode: Mode,
        reason: str = "",
        since: str | None = None,
        until: str | None = None,
        when: Callable[[], bool] | None = None,
        order: int = 0,
        create: bool = False,
        aliases: bool = True,
    ) -> None:
        """Register a patch for `apply_patches`. Registering it again changes nothing.

        target: dotted name of a function, a method or, to replace, any other attribute.
        mode: "wrap" calls `fn(original, *args, **kwargs)`; "replace" puts `fn` in its place;
            "require" changes nothing, and only checks that the target exists.
        since, until: the library releases it serves, from `since` up to but not including `until`.
        when: asked on every call; while it is false the patch is passed over.
        order: wrappers stack over the replacement, lowest order innermost, then as registered.
        create: let a replacement add an attribute that does not exist.
        aliases: also patch the globals of other modules that hold the same function or class.
        """
        patch = Patch(
            self._feature, target, fn, mode, reason, since, until, when, order, create, aliases
        )
        if mode not in get_args(Mode):
            self._fail(patch, f"mode is {mode!r}; it must be 'wrap', 'replace' or 'require'")
        if "." not in target:
            self._fail(patch, "a target is a dotted name, such as package.module.function")
        same_target = [other for other in self.patches if other.target == target]
        if patch not in same_target:
            self._check_replacements([*same_target, patch])
            self._by_feature.setdefault(self._feature, []).append(patch)

    def apply_patches(self) -> None:
        """Patch the modules that are imported now, and the others as they are imported."""
        self._applied = [patch for patch in self.patches if patch.serves(self.version)]
        self._sync(None)
        waiting = {patch.target for patch in self._applied} - self._slots.keys()
        for name in {name for target in waiting for name in targets.prefixes(target)}:
            if name not in self._hooked and not targets.is_imported(name):
                self._hooked.add(name)
                register_post_import_hook(self._on_import, name)

    def remove_patches(self) -> None:
        """Undo and forget every patch."""
        self._by_feature.clear()
        self.apply_patches()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Undo every patch for a while, and then patch whatever the targets have become."""
        self._applied = []
        self._sync(None)
        try:
            yield
        finally:
            self.apply_patches()

    def import_targets(self) -> None:
        """Import the module of every waiting patch, so that each applies or fails now."""
        for patch in self._applied:
            for name in targets.prefixes(patch.target):
                if self.state(patch) is State.WAITING:
                    importlib.import_module(name)

    def state(self, patch: Patch) -> State:
        if not patch.serves(self.version):
            return State.OTHER_RELEASE
        if patch.mode == "require" and patch.target in self._present:
            return State.ACTIVE
        if patch.target in self._slots and patch in self._slots[patch.target].patches:
            return State.ACTIVE if patch.when is None or patch.when() else State.OFF
        return State.NOT_INSTALLED if self._not_installed(patch) else State.WAITING

    def _not_installed(self, patch: Patch) -> bool:
        packages = [name for name in self._optional if patch.target.startswith(name + ".")]
        return any(not targets.is_installed(name) for name in packages)

    def _on_import(self, module: ModuleType) -> None:
        self._hooked.discard(module.__name__)
        self._sync(module.__name__)

    def _sync(self, just_run: str | None) -> None:
        """Bring the slots in line with the applied patches, checking all before changing any."""
        for patch in self._applied:
            in_reach = just_run is None or patch.target.startswith(just_run + ".")
            known = self._present if patch.mode == "require" else self._slots
            if in_reach and patch.target not in known:
                self._resolve(patch, just_run)
        wanted: dict[Slot, list[Patch]] = {slot: [] for slot in self._slots.values()}
        for patch in sorted(self._applied, key=lambda p: (p.mode == "wrap", p.order)):
            if patch.mode != "require" and patch.target in self._slots:
                wanted[self._slots[patch.target]].append(patch)
        stale = {slot: patches for slot, patches in wanted.items() if patches != slot.patches}
        for slot, patches in stale.items():
            self._check(slot, patches)
        changes = [change for slot, patches in stale.items() if (change := slot.install(patches))]
        if changes:
            # A re-export's aliases may be older than the module that has just run.
            local = all(getattr(old, "__module__", None) == just_run for old, _ in changes)
            targets.rebind(changes, targets.modules_since(just_run if local else None))
        self._slots = {target: slot for target, slot in self._slots.items() if slot.patches}

    def _resolve(self, patch: Patch, just_run: str | None) -> None:
        name = patch.target.rpartition(".")[2]
        try:
            owner = targets.find_owner(patch.target, just_run)
        except targets.MissingTarget as error:
            if self._not_installed(patch):
                return
            self._fail(patch, str(error))
        if owner is None:
            return
        if patch.mode == "require":
            if not targets.has_attribute(owner, name):
                self._fail(patch, "it does not exist")
            self._present.add(patch.target)
            return
        found = inspect.getattr_static(owner, name, ABSENT)
        found = found if patch.aliases else ABSENT  # this name alone, even if it is a re-export
        sharing = (slot for slot in self._slots.values() if slot.holds(owner, name, found))
        late = just_run is None and patch.target.startswith(self._package + ".")
        self._slots[patch.target] = next(sharing, None) or Slot(owner, name, patch.aliases, late)

    def _check(self, slot: Slot, patches: list[Patch]) -> None:
        self._check_replacements(patches)
        for patch in patches:
            if slot.stored is ABSENT and not patch.create:
                self._fail(patch, "it does not exist")
            if not slot.is_function and (patch.mode == "wrap" or patch.when):
                self._fail(patch, "it is not a function, so it can only be replaced outright")

    def _check_replacements(self, patches: list[Patch]) -> None:
        rivals = [p for p in patches if p.mode == "replace" and p.serves(self.version)]
        if len(rivals) > 1:
            self._fail(rivals[1], f"feature '{rivals[0].feature}' replaces it already")

    def _fail(self, patch: Patch, why: str) -> NoReturn:
        verb = "use" if patch.mode == "require" else "patch"
        raise PatchError(
            f"feature '{patch.feature}' cannot {verb} {patch.target} "
            f"on {self.library} {self.version}: {why}"
        ) from None
