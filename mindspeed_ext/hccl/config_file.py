"""Read and check a file that maps group names to options."""

from yaml import Node

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import document, keys, names


def read(path: str) -> dict[str, keys.Options]:
    """Checked options by Megatron's group name, or by `default`."""
    file = document.Document(path)
    return groups(file, file.root)


def groups(file: document.Document, mapping: Node | None) -> dict[str, keys.Options]:
    """The same, from one mapping of a file."""
    entries = file.entries(mapping, names.group_name, "tp: {hccl_buffer_size: 64}")
    return {group: _options(file, group, node) for group, (_, node) in entries.items()}


def _options(file: document.Document, group: str, node: Node) -> keys.Options:
    options = {}
    for key, (at, value) in file.entries(node, keys.key_name, "hccl_buffer_size: 64").items():
        with file.at(at):
            options[key] = _value(group, key, value)
    return options


def _value(group: str, key: str, node: Node) -> keys.Value:
    if (group, key) == (names.DEFAULT, keys.LABEL):
        raise ConfigError(f"{key} labels one group, so it cannot go under {group}")
    if (group, key) == (names.DEFAULT, "hccl_buffer_name"):
        raise ConfigError(f"{key} under {group} would make groups that run together share a buffer")
    kind = document.kind(node)
    if kind in ("null", "seq", "map") or (isinstance(keys.KEYS[key], keys.Text) and kind != "str"):
        raise ConfigError(f"{key} must be {keys.KEYS[key]}, not {document.show(node)}")
    return keys.read_value(key, document.text(node))
