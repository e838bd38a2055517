"""Read a list of sub-models from our YAML or JSON, or from MindSpeed-MM's model file."""

import difflib
import re
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any

from yaml import Node, SafeLoader

from mindspeed_ext.dist_train.config import DEGREES, Config, SubModel
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import config_file as hccl_file
from mindspeed_ext.hccl.document import Document, kind, show, text
from mindspeed_ext.parallel.layout import WORLD

#: The last two are MindSpeed's, and choose between behaviours that are all available here.
_TOP_KEYS = ("model_config", "model_name", "use_multiparam_send_recv")
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n\0]*|(?<!\S)/\*.*?\*/', re.DOTALL)


def read(path: str) -> Config:
    file = Document(path, _without_comments)
    node = file.entries(file.root, str, "model_config:").get("dist_config", (None, file.root))[1]
    if "model_config" not in file.entries(node, str, "model_config:"):
        raise ConfigError(f"{path}: found no model_config, at the top or under dist_config")
    key, listed = file.entries(node, _one_of(_TOP_KEYS), "model_config:")["model_config"]
    if kind(listed) != "seq" or not listed.value:
        raise file.error(key, "model_config must be a list of at least one sub-model")
    entries = [_entry(file, item, index) for index, item in enumerate(listed.value)]
    if not any("inputs" in entry for entry in entries):
        for before, entry in pairwise(entries):
            entry["inputs"] = (before["name"],)
    return Config(path, tuple(SubModel(**entry) for entry in entries))


def _without_comments(source: str) -> str:
    """JSON as people write it, made readable as YAML. Lines keep their numbers."""
    source = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), source)
    is_json = source.lstrip("\ufeff \t\r\n").startswith(("{", '"'))
    return source.replace("\t", " ") if is_json else source


def _one_of(keys: Collection[str]) -> Callable[[str], str]:
    def known(key: str) -> str:
        if (name := key.replace("-", "_")) in keys:
            return name
        if "virtual" in key:
            raise ConfigError(f"{key}: --dist-train does not support virtual pipeline stages")
        close = difflib.get_close_matches(name.lower(), keys, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(keys)}"
        raise ConfigError(f"unknown key {key!r}; {hint}")

    return known


def _entry(file: Document, node: Node, index: int) -> dict[str, Any]:
    readers = _READERS | {
        "hccl": lambda value: _hccl(file, value),
        "args": lambda value: _values(file, value, _ARGS, "num_layers: 24"),
    }
    entry = _values(file, node, readers, "name: vit")
    for key in ("name", "world_size"):
        if key not in entry:
            raise file.error(node, f"this sub-model has no {key}")
    if entry.setdefault("model_index", index) != index:
        raise file.error(
            node,
            f"model_index is {entry['model_index']}, but this is entry {index}, counted from 0",
        )
    entry.pop("auto_tuning_flag", None)  # it waives a check of names, and we take any
    return entry | {"source": f"{file.path}:{node.start_mark.line + 1}"}


def _values(
    file: Document, node: Node, readers: dict[str, Callable[[Node], Any]], example: str
) -> dict[str, Any]:
    values = {}
    for key, (at, value) in file.entries(node, _one_of(readers), example).items():
        try:
            values[key] = readers[key](value)
        except _Expected as wanted:
            found = repr(value.value) if kind(value) in ("int", "float", "bool") else show(value)
            raise file.error(at, f"{key} must be {wanted}, not {found}") from None
    return values


class _Expected(Exception):
    """What a value should have been."""


def _whole(least: int) -> Callable[[Node], int]:
    def whole(node: Node) -> int:
        digits = kind(node) in ("int", "str") and re.fullmatch("[0-9]{1,9}", node.value)
        if not digits or int(node.value) < least:
            raise _Expected(f"a whole number of at least {least}")
        return int(node.value)

    return whole


def _size_or_none(node: Node) -> int | None:
    return None if kind(node) == "null" else _whole(1)(node)


def _switch(node: Node) -> bool:
    if kind(node) != "bool" or node.value.lower() not in SafeLoader.bool_values:
        raise _Expected("true or false")
    return bool(SafeLoader.bool_values[node.value.lower()])


def _name(node: Node) -> str:
    if kind(node) not in ("str", "bool") or not re.fullmatch(r"(?a)[A-Za-z_]\w{0,63}", text(node)):
        raise _Expected("an identifier: up to 64 ASCII letters, digits and _, no digit first")
    return text(node)


def _names(node: Node) -> tuple[str, ...]:
    return tuple(map(_name, node.value if kind(node) == "seq" else [node]))


def _hccl(file: Document, node: Node) -> dict[str, Any]:
    groups = hccl_file.groups(file, node)
    if WORLD in groups:
        raise file.error(node, f"hccl: all sub-models share {WORLD}; set it in --hccl-config")
    return groups


_READERS: dict[str, Callable[[Node], Any]] = {
    "name": _name,
    **dict.fromkeys(("world_size", *DEGREES), _whole(1)),
    **dict.fromkeys(("forward_only", "main_dp", "auto_tuning_flag"), _switch),
    "model_index": _whole(0),
    "inputs": _names,
}
_ARGS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(
        (
            "num_layers",
            "hidden_size",
            "ffn_hidden_size",
            "num_attention_heads",
            "kv_channels",
            "seq_length",
            "max_position_embeddings",
        ),
        _whole(1),
    ),
    **dict.fromkeys(
        (
            "num_query_groups",
            "num_experts",
            "moe_ffn_hidden_size",
            "decoder_first_pipeline_num_layers",
            "decoder_last_pipeline_num_layers",
        ),
        _size_or_none,
    ),
    "sequence_parallel": _switch,
}
