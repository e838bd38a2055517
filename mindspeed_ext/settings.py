"""The settings that patches read when they are called."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_current = Namespace()


def get() -> Namespace:
    """Megatron's arguments once they are validated; until then, our flags alone."""
    return _current


def use(args: Namespace) -> None:
    """Make `args` the current settings."""
    global _current
    _current = args


@contextmanager
def override(**values: Any) -> Iterator[None]:
    """Change some settings for a while, without validating them."""
    before = _current
    use(Namespace(**{**vars(before), **values}))
    try:
        yield
    finally:
        use(before)
