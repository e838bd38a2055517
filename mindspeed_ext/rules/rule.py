"""What a rule is, and when it is broken.

A condition is about one of Megatron's arguments, one of ours, or a fact of `facts.py`:

    async_save                    it is set
    optimizer=adam|sgd            it is one of these; a list has one of these
    optimizer!=adam|sgd           it is given, and is none of these
    tp_y>1, tp_y<2                it is given, and is above or below
    eval_micro_batch_size!=$name  the same against another argument
    not zero_stage=2              the opposite, which also holds where it is not given
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from packaging.version import Version

from mindspeed_ext import megatron_flags
from mindspeed_ext.errors import ConfigError

Values = Mapping[str, Any]
_CONDITION = re.compile(r"(not )?(\w+)(?:(=|!=|<|>)(\S+))?")


def _text(value: Any) -> str:
    return str(getattr(value, "name", value))  # an enum goes by its name


@dataclass(frozen=True)
class Condition:
    negated: bool
    name: str
    operator: str | None
    operands: tuple[str, ...]

    @classmethod
    def parse_all(cls, text: str) -> tuple["Condition", ...]:
        return tuple(
            cls(bool(negated), name, operator or None, tuple(filter(None, operands.split("|"))))
            for negated, name, operator, operands in _CONDITION.findall(text)
        )

    @property
    def names(self) -> list[str]:
        return [self.name, *(word[1:] for word in self.operands if word.startswith("$"))]

    def holds(self, values: Values) -> bool:
        value = values.get(self.name)
        return (value is not None and self._compare(value, values)) != self.negated

    def _compare(self, value: Any, values: Values) -> bool:
        if self.operator is None:
            return bool(value) and value != "none"
        operands = [
            _text(values.get(word[1:]) or megatron_flags.DEFAULTS.get(word[1:]))
            if word.startswith("$")
            else word
            for word in self.operands
        ]
        if self.operator in "<>":
            if not (isinstance(value, Real) and operands[0].isdecimal()):
                return False
            limit = int(operands[0])
            return float(value) < limit if self.operator == "<" else float(value) > limit
        items = value if isinstance(value, list | tuple | frozenset) else [value]
        return any(_text(item) in operands for item in items) == (self.operator == "=")

    def show(self, values: Values) -> str:
        """The argument as the job gives it."""
        value, name = values.get(self.name), megatron_flags.spelling(self.name)
        if self.operator == "=":
            value = self.operands[0] if isinstance(value, list | tuple) else value
        return name if isinstance(value, bool | list | tuple) else f"{name} {_text(value)}"


@dataclass(frozen=True)
class Rule:
    #: Any one of these breaks the rule,
    refused: tuple[Condition, ...]
    #: where all of these hold.
    when: tuple[Condition, ...]
    #: The error, with `{}` for what is refused.
    says: str
    reason: str
    #: The releases on which it holds, as for a patch.
    since: str | None = None
    until: str | None = None
    #: For a rule of arithmetic: raises a ConfigError, in place of `says`, or lets the job pass.
    test: Callable[[Values], None] | None = None

    def problems(self, values: Values) -> Iterator[str]:
        if not (all(each.holds(values) for each in self.when) and self._on(values["release"])):
            return
        for refused in (each for each in self.refused if each.holds(values)):
            if self.test is None:
                yield f"{self.says.format(refused.show(values))}{self.releases}: {self.reason}."
                continue
            try:
                self.test(values)
            except ConfigError as error:
                yield str(error)

    def _on(self, release: str | None) -> bool:
        if release is None:
            return not (self.since or self.until)
        has_begun = not self.since or Version(release) >= Version(self.since)
        return has_begun and (not self.until or Version(release) < Version(self.until))

    @property
    def releases(self) -> str:
        bounds = ("from", self.since), ("before", self.until)
        return " and".join(f" {word} megatron-core {bound}" for word, bound in bounds if bound)


@dataclass
class Topic:
    """Rules that share a condition and a wording."""

    title: str
    when: str = ""
    says: str = ""
    rules: list[Rule] = field(default_factory=list)

    def refuse(
        self, refused: str, reason: str, when: str = "", says: str = "", **more: Any
    ) -> None:
        conditions = Condition.parse_all(refused), Condition.parse_all(f"{self.when} {when}")
        self.rules.append(Rule(*conditions, says or self.says, reason, **more))
