"""Find the first setting on which ranks differ, and say which of them have what."""

import json
from collections.abc import Sequence
from typing import Any

from mindspeed_ext.process_groups.summary import name_ranks

#: Ranks that have the same settings, and those settings as JSON data.
Variant = tuple[Sequence[int], dict[str, Any]]
_MOST_SHOWN, _LONGEST = 4, 200


def first_difference(variants: Sequence[Variant]) -> str | None:
    """A rank that lacks a setting has no say in it. Inside a setting, a missing key is unset."""
    for name in dict.fromkeys(name for _, values in variants for name in values):
        known = [(ranks, values[name]) for ranks, values in variants if name in values]
        if found := _difference([name], known):
            return found
    return None


def _difference(path: list[str], known: list[tuple[Sequence[int], Any]]) -> str | None:
    if all(isinstance(value, dict | None) for _, value in known):
        for key in dict.fromkeys(key for _, value in known for key in value or ()):
            inner = [(ranks, (value or {}).get(key)) for ranks, value in known]
            if found := _difference([*path, key], inner):
                return found
        return None
    holders: dict[str, list[int]] = {}
    for ranks, value in known:
        text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
        holders.setdefault(text, []).extend(ranks)
    if len(holders) == 1:
        return None
    parts = [f"{text[:_LONGEST]} on {name_ranks(sorted(r))}" for text, r in holders.items()]
    if len(parts) > _MOST_SHOWN:
        parts[_MOST_SHOWN:] = ["other values on the rest"]
    return f"{': '.join(path)} is {', but '.join([parts[0], ', and '.join(parts[1:])])}"
