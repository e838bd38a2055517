"""Names as people type them."""

from collections.abc import Collection
from difflib import get_close_matches

from mindspeed_ext.errors import ConfigError


def nearest(name: str, valid: Collection[str], cutoff: float = 0.6) -> str | None:
    """The one of `valid` that is most like `name`, if their similarity reaches `cutoff`."""
    return next(iter(get_close_matches(name[:128], valid, n=1, cutoff=cutoff)), None)


def normalize(text: str) -> str:
    """A name may be in any letter case, and have `-` for `_`."""
    return text.strip().lower().replace("-", "_")


def lookup(text: str, valid: Collection[str], kind: str) -> str:
    """The one of `valid` that `text` spells."""
    name = normalize(text)
    if name in valid:
        return name
    close = nearest(name, valid)
    hint = f"the nearest valid name is '{close}'" if close else f"use {', '.join(valid)}"
    raise ConfigError(f"unknown {kind} {text[:64]!r}; {hint}")
