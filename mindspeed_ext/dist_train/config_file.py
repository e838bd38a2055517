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
_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def read(path: str) -> Config:
    entries = read_entries(path)
    sizes = {entry["name"]: entry.get("world_size", 0) for entry in entries}
    for entry in entries:
        if "shares" in entry:
            entry.setdefault("world_size", sizes.get(entry["shares"], 0))
        elif "world_size" not in entry:
            raise ConfigError(f"{entry['source']}: this sub-model has no world_size")
    return Config(path, tuple(SubModel(**entry) for entry in entries))


def read_entries(path: str) -> list[dict[str, Any]]:
    """The fields of each `SubModel`, as far as the file gives them."""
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
    return entries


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
        "cost": lambda value: _values(file, value, _COST, "forward_ms: 12.5"),
    }
    entry = _values(file, node, readers, "name: vit")
    if "name" not in entry:
        raise file.error(node, "this sub-model has no name")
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


def _amount(node: Node) -> float:
    number = kind(node) in ("int", "float", "str") and _NUMBER.fullmatch(node.value)
    if not number or float(node.value) > 1e15:
        raise _Expected("a number from 0 to 1e15, such as 12.5 or 7e9")
    return float(node.value)


def _amounts(node: Node) -> tuple[float, ...]:
    amounts = tuple(map(_amount, node.value if kind(node) == "seq" else [node]))
    if not any(amounts):
        raise _Expected("a list with a number above 0")
    return amounts


def _choice(*words: str) -> Callable[[Node], str | None]:
    def choice(node: Node) -> str | None:
        if kind(node) != "null" and node.value not in words:
            raise _Expected(f"{', '.join(words)} or null")
        return None if kind(node) == "null" else str(node.value)

    return choice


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
    **dict.fromkeys(("name", "shares"), _name),
    **dict.fromkeys(("world_size", *DEGREES, "span", "run_ahead"), _whole(1)),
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
            "moe_router_topk",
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
            "recompute_num_layers",
        ),
        _size_or_none,
    ),
    **dict.fromkeys(("sequence_parallel", "swiglu"), _switch),
    "recompute_granularity": _choice("full", "selective"),
    "recompute_method": _choice("uniform", "block"),
}
_COST: dict[str, Callable[[Node], Any]] = {
    "units": _amounts,
    "vocab_size": _whole(0),
    **dict.fromkeys(("forward_ms", "backward_ms", "overhead_ms", "update_ms"), _amount),
    **dict.fromkeys(("parameters", "activation_mb", "output_mb"), _amount),
}
