"""One line of the report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    #: Only a problem makes the command fail.
    level: Literal["ok", "warning", "problem"]
    subject: str
    detail: str


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
