"""The schema of a file that maps group names to options."""

from functools import partial
from typing import Annotated, Any

from pydantic import PlainValidator, TypeAdapter
from typing_extensions import TypedDict

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import keys, names
from mindspeed_ext.utils import yaml

_NOT_UNDER_DEFAULT = {
    keys.LABEL: "labels one group",
    keys.SHARED_BUFFER: "would make groups that run together share a buffer",
}


def _value(kind: keys.Kind, text: Any) -> keys.Value:
    if not isinstance(text, str) or (value := kind.read(text)) is None:
        raise ValueError(f"must be {kind}")
    return value


def _key_under_default(text: str) -> str:
    if (key := keys.key_name(text)) in _NOT_UNDER_DEFAULT:
        raise ConfigError(f"{key} {_NOT_UNDER_DEFAULT[key]}, so it cannot go under default")
    return key


def _typed_dict(fields: dict[str, Any]) -> Any:
    return TypedDict("Fields", fields, total=False)  # type: ignore[operator]


_Options: Any = _typed_dict(
    {key: Annotated[Any, PlainValidator(partial(_value, kind))] for key, kind in keys.KEYS.items()}
)
_EXAMPLE = "hccl_buffer_size: 64"
ByGroup: Any = _typed_dict(
    dict.fromkeys(names.NAMES, Annotated[_Options, yaml.keyed(keys.key_name, _EXAMPLE)])
    | {names.DEFAULT: Annotated[_Options, yaml.keyed(_key_under_default, _EXAMPLE)]}
)
_SCHEMA: TypeAdapter[dict[str, keys.Options]] = TypeAdapter(
    Annotated[ByGroup, yaml.keyed(names.group_name, f"tp: {{{_EXAMPLE}}}")]
)


def read(path: str) -> dict[str, keys.Options]:
    """Checked options by Megatron's group name, or by `default`."""
    return yaml.read(path, _SCHEMA)
