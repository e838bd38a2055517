"""Flags and the arguments that they set."""

from collections.abc import Mapping
from typing import Any


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that have one of `defaults`, and are not at it."""
    return {n: values[n] for n, usual in defaults.items() if values.get(n) not in (None, usual)}
