"""Read flags from a mapping as strictly as a parser reads them from a command line."""

import os
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn, cast

from mindspeed_ext.errors import ConfigError

_NUMBERS: dict[Any, tuple[type, str]] = {int: (Integral, "an integer"), float: (Real, "a number")}
_WORDS = {"true": True, "false": False}


def name_of(flag: str) -> str:
    """`--tp-x` as `tp_x`."""
    return flag.lstrip("-").replace("-", "_")


def actions(parser: ArgumentParser) -> dict[str, Action]:
    """The parser's flags, by argument name and by the name of each spelling."""
    spelt = {name_of(flag): action for action in parser._actions for flag in action.option_strings}
    return spelt | {action.dest: spelt.get(action.dest, action) for action in parser._actions}


def read(parser: ArgumentParser, mapping: Mapping[Any, Any]) -> tuple[Namespace, dict[str, Any]]:
    """All the parser's flags, as `mapping` sets them, and the keys that are not among them."""
    known, ours, others = actions(parser), parser.parse_args([]), {}
    for key, value in mapping.items():
        name = name_of(str(key))
        if name not in known:
            others[name] = value
        elif value is not None:
            action = known[name]
            if name == action.dest:
                setattr(ours, name, _converted(action, value))
            elif action.nargs != 0:
                action(parser, ours, _converted(action, value))
            elif _switch(action, value):
                action(parser, ours, [])
    return ours, others


def _converted(action: Action, value: Any) -> Any:
    if action.nargs == 0:
        return _switch(action, value) if isinstance(action.default, bool) else value
    if action.nargs in (None, "?") and type(action).__name__ != "_AppendAction":
        return _one(action, value)
    several = isinstance(value, Iterable) and not isinstance(value, str)
    items = [_one(action, item) for item in (value if several else [value])]
    if isinstance(action.nargs, int) and len(items) != action.nargs:
        _refuse(action, value, f"{action.nargs} values")
    return items


def _switch(action: Action, value: Any) -> bool:
    switch = _WORDS.get(value.lower()) if isinstance(value, str) else value
    if not isinstance(switch, Integral) or switch not in (0, 1):
        _refuse(action, value, "True or False")
    return bool(switch)


def _one(action: Action, value: Any) -> Any:
    kind, wanted = _NUMBERS.get(action.type, (object, "a value that it takes"))
    if action.type in (None, str):
        kind, wanted = str, "text"
    if action.choices:
        *first, last = map(str, action.choices)
        wanted = f"{', '.join(first)} or {last}" if first else last
    converted: Any = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(converted, str | kind) or (isinstance(value, bool) and kind is not object):
        _refuse(action, value, wanted)
    if callable(action.type) and (isinstance(converted, str) or action.type in _NUMBERS):
        try:
            converted = action.type(cast(Any, converted))
        except (ValueError, OverflowError, ArgumentTypeError):
            _refuse(action, value, wanted)
    if action.choices and converted not in action.choices:
        _refuse(action, value, wanted)
    return converted


def _refuse(action: Action, value: Any, wanted: str) -> NoReturn:
    raise ConfigError(f"{action.option_strings[0]} is {value!r:.60}, not {wanted}")
