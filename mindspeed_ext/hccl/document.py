"""Read a small YAML file as nodes, which keep their line and their text as it was written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from mindspeed_ext.errors import ConfigError

MAX_BYTES = 2**20
MAX_NODES = 10_000  # with every alias expanded
MAX_DEPTH = 16
_CORE_TAG = "tag:yaml.org,2002:"


class _BoundedLoader(yaml.SafeLoader):
    """Gives up on a document as soon as it is too deep, or would expand too far."""

    def __init__(self, stream: bytes, clean: Callable[[str], str]) -> None:
        super().__init__(stream)
        self.buffer = self.buffer.replace("\N{NO-BREAK SPACE}", " ")  # as web pages paste spaces
        self.buffer = clean(self.buffer)
        self._expanded = self._depth = 0
        self._weights: dict[yaml.Node | None, int] = {}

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


class Document:
    """One file. Every error from it starts with the path and the line."""

    def __init__(self, path: str, clean: Callable[[str], str] = str) -> None:
        """`clean` may rewrite the text before it is parsed."""
        self.path = path
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ConfigError(f"{path}: the file is larger than the limit of 1 MB")
            self.root: yaml.Node | None = _BoundedLoader(data, clean).get_single_node()
        except OSError as error:
            raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
        except yaml.reader.ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            raise ConfigError(f"{path}:{line}: not UTF-8 text ({error.reason})") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            raise ConfigError(f"{path}:{line}: cannot read this YAML: {problem}") from None

    def error(self, node: yaml.Node, message: object) -> ConfigError:
        return ConfigError(f"{self.path}:{node.start_mark.line + 1}: {message}")

    @contextmanager
    def at(self, node: yaml.Node) -> Iterator[None]:
        """Blame `node` for a ConfigError raised inside."""
        try:
            yield
        except ConfigError as error:
            raise self.error(node, error) from None

    def entries(
        self, node: yaml.Node | None, canonical: Callable[[str], str], example: str
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's key and value nodes by `canonical(key)`, with `<<` merged in.

        Nothing counts as an empty mapping. Two keys with one canonical name are an error.
        """
        if node is None or kind(node) == "null":
            return {}
        if kind(node) != "map" or not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"expected lines such as '{example}', not {show(node)}")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            with self.at(key):
                name = "<<" if kind(key) == "merge" else canonical(text(key))
                if name in own:
                    first = own[name][0]
                    raise ConfigError(
                        f"duplicate key {key.value!r}: line {first.start_mark.line + 1} "
                        f"already sets {name}"
                    )
            own[name] = key, value
        if "<<" in own:
            merged = own.pop("<<")[1]
            for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                own = self.entries(source, canonical, example) | own
        return own


def kind(node: yaml.Node) -> str:
    """The type that YAML gives a node: "str", "int", "null", "map" and so on."""
    return node.tag.removeprefix(_CORE_TAG)


def text(node: yaml.Node) -> str:
    """A single value, as it was written."""
    plain = kind(node) in ("str", "int", "float", "bool", "timestamp")
    if not (plain and isinstance(node, yaml.ScalarNode)):
        raise ConfigError(f"expected a number or text, not {show(node)}")
    return str(node.value)


def show(node: yaml.Node) -> str:
    names = {"null": "an empty value", "seq": "a list", "map": "a mapping"}
    if kind(node) == "str":
        return f"the text {node.value[:64]!r}"
    return names.get(kind(node), f"a value of type {kind(node)}")
