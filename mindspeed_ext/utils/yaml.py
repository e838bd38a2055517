"""Read a YAML or JSON config file of bounded size, and validate it with pydantic.

A schema gets each scalar as the text that was written, so `064` is not octal and `no` can be a
name. It gets each mapping as a YAML node, which `keyed` opens. Every error starts with the path
and the line.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError, WrapValidator

from mindspeed_ext.errors import ConfigError

T = TypeVar("T")
MAX_BYTES = 2**20
MAX_NODES = 500_000  # with every alias expanded; a file without aliases hardly has room for more
MAX_DEPTH = 16
_CORE_TAG = "tag:yaml.org,2002:"
#: A string, a comment, any other token of JSON, or all the rest of a text that is not JSON.
_JSON_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*"|(?P<blank>\t|//[^\n\0]*|/\*[\s\S]*?\*/)'
    r"|[][{}:, \r\n\ufeff0-9eE.+-]+|true|false|null|NaN|Infinity|[\s\S]+"
)


class _LocatedError(Exception):
    """Not a ValueError, so that pydantic lets it through as it is."""

    def __init__(self, node: yaml.Node, message: object) -> None:
        super().__init__(f"{where(node)}: {message}")


class _BoundedLoader(yaml.SafeLoader):
    """Gives up on a document as soon as it is too deep, or would expand too far."""

    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(data)
        self.name = path
        text = self.buffer.replace("\N{NO-BREAK SPACE}", " ")  # as web pages paste spaces
        self._text = _JSON_TOKEN.sub(_without_comment, text)
        # The scanner sees `#` for `//`, and so tells comments from strings by its own rules.
        self.buffer = re.sub(r"(?<![^\s\ufeff])//", "#/", self._text)
        self._expanded = self._depth = 0
        self._weights: dict[yaml.Node | None, int] = {}

    def prefix(self, length: int = 1) -> str:
        return self._text[self.pointer : self.pointer + length]

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (OverflowError, ValueError):  # PyYAML lets these out, for "\UFFFFFFFF" and the like
            problem = "a number or an escape is out of range"
            raise yaml.MarkedYAMLError(None, None, problem, self.get_mark()) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, before = self.peek_event().start_mark, self._expanded
        alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"nested more than {MAX_DEPTH} deep", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias to a node that is still open contains itself.
        self._expanded += self._weights.get(node, MAX_NODES) if alias else 1
        self._weights.setdefault(node, self._expanded - before)
        if self._expanded > MAX_NODES:
            problem = f"more than {MAX_NODES} items once aliases are expanded"
            raise yaml.MarkedYAMLError(None, None, problem, mark)
        return node


def _without_comment(token: re.Match[str]) -> str:
    """YAML reads JSON, but for its comments and tabs. Lines keep their numbers."""
    return " " + "\n" * token[0].count("\n") if token["blank"] else token[0]


def read(path: str, schema: TypeAdapter[T]) -> T:
    """The file's content, as `schema` validates it."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path}: the file is larger than the limit of 1 MB")
        root = _parse(path, data)
        return schema.validate_python(root and _plain(root))
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text ({error.reason})") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{path}:{line}: cannot read this YAML: {problem}") from None
    except ValidationError as error:
        raise ConfigError(f"{path}:1: {_describe('the file', error.errors()[0])}") from None
    except _LocatedError as error:
        raise ConfigError(str(error)) from None


@lru_cache(4)  # a job reads each of its files several times
def _parse(path: str, data: bytes) -> yaml.Node | None:
    return _BoundedLoader(path, data).get_single_node()


def where(node: yaml.Node) -> str:
    return f"{node.start_mark.name}:{node.start_mark.line + 1}"


def keyed(canonical: Callable[[str], str | None], example: str) -> WrapValidator:
    """Annotates a TypedDict. `canonical` gives a key's name, or None to pass over its entry."""

    def validate(node: Any, handler: Callable[[Any], Any]) -> Any:
        wanted = ValueError(f"must be lines such as '{example}'")
        if not isinstance(node, yaml.MappingNode | None):
            raise wanted
        entries = _entries(node, canonical) if node else {}
        try:
            return handler({name: _plain(value) for name, (_, value) in entries.items()})
        except ValidationError as error:
            if node is None:
                raise wanted from None
            first = error.errors()[0]
            name = str(first["loc"][0])
            key = entries[name][0] if name in entries else node
            raise _LocatedError(key, _describe(name, first)) from None

    return WrapValidator(validate)


def must_be(wanted: str) -> WrapValidator:
    """Annotates a type with the words that its errors use."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {wanted}") from None

    return WrapValidator(validate)


def _entries(
    node: yaml.Node, canonical: Callable[[str], str | None]
) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """A mapping's key and value nodes by name, with `<<` merged in."""
    if not isinstance(node, yaml.MappingNode):
        raise _LocatedError(node, f"<< takes mappings, not {_show(_plain(node))}")
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(text := _plain(key), str):
            raise _LocatedError(key, f"a key must be a name, not {_show(text)}")
        try:
            name = text if text == "<<" else canonical(text)
        except ConfigError as error:
            raise _LocatedError(key, error) from None
        if name in own:
            line = own[name][0].start_mark.line + 1
            raise _LocatedError(key, f"duplicate key {text!r}: line {line} already sets {name}")
        if name is not None:
            own[name] = key, value
    if "<<" in own:
        merged = own.pop("<<")[1]
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            own = _entries(source, canonical) | own
    return own


def _plain(node: yaml.Node) -> Any:
    """Text, None or a list. A mapping, or a value of an unknown type, stays a node."""
    kind = node.tag.removeprefix(_CORE_TAG)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return node
    if kind in ("str", "int", "float", "bool", "timestamp", "merge"):
        return node.value
    return None if kind == "null" else node


def _describe(name: str, error: Mapping[str, Any]) -> str:
    if error["type"] == "missing":
        return f"{name} is missing"
    subject = f"each item of {name}" if error["loc"][1:] else name
    rule = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{subject} {rule}, not {_show(error['input'])}"


def _show(value: Any) -> str:
    if isinstance(value, str):
        return repr(value[:64])
    if isinstance(value, yaml.ScalarNode):
        return f"a value of type {value.tag.removeprefix(_CORE_TAG)}"
    if not value:
        return "an empty value"
    return "a list" if isinstance(value, list) else "a mapping"
