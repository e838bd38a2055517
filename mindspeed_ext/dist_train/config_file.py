"""Read a list of sub-models from our YAML or JSON, or from MindSpeed-MM's model file."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, WrapValidator
from typing_extensions import NotRequired, Required, TypedDict

from mindspeed_ext import megatron_flags
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl.config_file import ByGroup
from mindspeed_ext.hccl.names import group_name
from mindspeed_ext.process_groups.layout import WORLD
from mindspeed_ext.utils import spelling, yaml
from mindspeed_ext.utils.yaml import must_be


def _key_of(section: type, text: str) -> str:
    if "virtual" in text:
        raise ConfigError(f"{text[:64]}: --dist-train does not support virtual pipeline stages")
    return spelling.lookup(text, section.__annotations__, "key")


def _keys_of(section: type, example: str) -> WrapValidator:
    return yaml.keyed(partial(_key_of, section), example)


def _own_group(text: str) -> str:
    if (name := group_name(text)) == WORLD:
        raise ConfigError(f"hccl: all sub-models share {WORLD}; set it in --hccl-config")
    return name


def _some_work(units: tuple[float, ...]) -> tuple[float, ...]:
    if not any(units):
        raise ValueError("must have a number above 0")
    return units


_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Count = Annotated[int, Field(ge=0, lt=10**9), must_be("a whole number of at least 0")]
Size = Annotated[int, Field(ge=1, lt=10**9), must_be("a whole number of at least 1")]
Amount = Annotated[float, Field(ge=0, le=1e15), must_be("a number from 0 to 1e15, such as 12.5")]
Switch = Annotated[bool, must_be("true or false")]
Name = Annotated[
    str,
    Field(pattern="^[A-Za-z_][A-Za-z0-9_]{0,63}$"),
    must_be("an identifier: up to 64 ASCII letters, digits and _, no digit first"),
]


#: Megatron's arguments that a sub-model can have its own of, and those that it can also unset.
_OWN = """num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels seq_length
    max_position_embeddings moe_router_topk sequence_parallel swiglu"""
_OPTIONAL = """num_query_groups num_experts moe_ffn_hidden_size decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers recompute_num_layers recompute_granularity recompute_method"""


def _type_of(name: str) -> Any:
    if choices := megatron_flags.CHOICES.get(name):
        return Literal[choices]
    return {bool: Switch, int: Size}[megatron_flags.TYPES[name]]


_ARGS = {n: _type_of(n) for n in _OWN.split()} | {n: _type_of(n) | None for n in _OPTIONAL.split()}
Args = TypedDict("Args", _ARGS, total=False)  # type: ignore[misc]


class CostEntry(TypedDict, total=False):
    units: Annotated[tuple[Amount, ...], _ONE_OR_MORE, AfterValidator(_some_work)]
    vocab_size: Count
    forward_ms: Amount
    backward_ms: Amount
    overhead_ms: Amount
    update_ms: Amount
    parameters: Amount
    activation_mb: Amount
    output_mb: Amount


class Entry(TypedDict, total=False):
    """The fields of `SubModel`."""

    name: Required[Name]
    world_size: Size
    model_index: Count
    tensor_model_parallel_size: Size
    pipeline_model_parallel_size: Size
    context_parallel_size: Size
    expert_model_parallel_size: Size
    expert_tensor_parallel_size: Size
    shares: Name
    span: Size
    run_ahead: Size
    forward_only: Switch
    main_dp: Switch
    inputs: Annotated[tuple[Name, ...], _ONE_OR_MORE]
    hccl: Annotated[ByGroup, yaml.keyed(_own_group, "tp: {hccl_buffer_size: 64}")]
    args: Annotated[Args, _keys_of(Args, "num_layers: 24")]
    cost: Annotated[CostEntry, _keys_of(CostEntry, "forward_ms: 12.5")]
    auto_tuning_flag: Switch  # MindSpeed's; it waives a check of names, and we take any


def _with_source(node: Any, validate: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    return validate(node) | {"source": yaml.where(node)}


class DistConfig(TypedDict):
    model_config: Annotated[
        list[Annotated[Entry, _keys_of(Entry, "name: vit"), WrapValidator(_with_source)]],
        Field(min_length=1),
        must_be("a list of at least one sub-model, such as '- name: vit'"),
    ]
    # MindSpeed's. They choose between behaviours that are all available here.
    model_name: NotRequired[Any]
    use_multiparam_send_recv: NotRequired[Any]


_Listed = Annotated[DistConfig, _keys_of(DistConfig, "model_config:")]


class Top(TypedDict, total=False):
    """Tells MindSpeed-MM's file, whose other keys are passed over, from ours."""

    dist_config: _Listed
    model_config: Any


def _top_key(text: str) -> str | None:
    return name if (name := spelling.normalize(text)) in Top.__annotations__ else None


_TOP: TypeAdapter[Any] = TypeAdapter(Annotated[Top, yaml.keyed(_top_key, "model_config:")])
_OURS: TypeAdapter[Any] = TypeAdapter(_Listed)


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
    if not (top := yaml.read(path, _TOP)):
        raise ConfigError(f"{path}: found no model_config, at the top or under dist_config")
    entries = (top.get("dist_config") or yaml.read(path, _OURS))["model_config"]
    for index, entry in enumerate(entries):
        entry.pop("auto_tuning_flag", None)
        if entry.setdefault("model_index", index) != index:
            raise ConfigError(
                f"{entry['source']}: model_index is {entry['model_index']}, "
                f"but this is entry {index}, counted from 0"
            )
    if not any("inputs" in entry for entry in entries):
        for before, entry in pairwise(entries):
            entry["inputs"] = (before["name"],)
    return entries
