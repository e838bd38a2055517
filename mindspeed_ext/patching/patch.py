"""The record of one patch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from packaging.version import Version

Mode = Literal["wrap", "replace", "require"]


class PatchError(RuntimeError):
    """A patch that cannot be applied. Not an ImportError, which guarded imports would swallow."""


@dataclass(frozen=True)
class Patch:
    """See `PatchManager.register_patch` for the fields."""

    feature: str
    target: str
    fn: Any
    mode: Mode
    reason: str = ""
    since: str | None = None
    until: str | None = None
    when: Callable[[], bool] | None = None
    order: int = 0
    create: bool = False
    aliases: bool = True

    def serves(self, version: str) -> bool:
        """Whether `version` lies in [since, until). A pre-release counts as its release."""
        release = Version(Version(version).base_version)
        return (self.since is None or release >= Version(self.since)) and (
            self.until is None or release < Version(self.until)
        )
