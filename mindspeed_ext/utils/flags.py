"""Flags and the arguments that they set."""

from collections.abc import Mapping
from typing import Any


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that have one of `defaults`, and are not at it."""
    return {n: values[n] for n, usual in defaults.items() if values.get(n) not in (None, usual)}


def differences(was: Mapping[str, Any], now: Mapping[str, Any], labels: Mapping[str, str]) -> str:
    """In words, what differs. `labels` gives each argument's name; one that `was` lacks is kept."""
    return ", ".join(
        f"{label} was {was[name]} and is {now.get(name)}"
        for label, name in labels.items()
        if name in was and was[name] != now.get(name)
    )


def as_list(value: Any) -> list[Any]:
    """Many of Megatron's arguments take one value, or a list."""
    return value if isinstance(value, list) else [value]
