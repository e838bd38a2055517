"""One line of the report."""

from typing import Literal, NamedTuple

#: Only a problem makes the command fail.
Level = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    level: Level
    subject: str
    detail: str


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
