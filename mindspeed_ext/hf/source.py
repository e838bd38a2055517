"""Find a model's files, and read its config and tokenizer, with transformers 4 or 5."""

import importlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.spelling import nearest

Location = str | os.PathLike[str]

#: The causal language model of each `model_type`.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "*.tiktoken",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "tokenization_*.py",
)
OTHER_FILES = ("generation_config.json", "configuration_*.py", "modeling_*.py")
#: transformers works out `layer_types` from these.
_LAYER_KEYS = {"num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers"}


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = "pip install transformers safetensors"  # the `hf` extra
        raise ConfigError(f"this needs {error.name}: {hint}") from error


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Other libraries refuse bad input with errors of many types."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{what}: {error or type(error).__name__}") from error


def refuse_unknown(names: Iterable[str], known: Iterable[str], owner: str) -> None:
    known = set(known)
    for name in sorted(set(names) - known):
        hint = f"; did you mean {close}?" if (close := nearest(name, known)) else ""
        raise ConfigError(f"unknown override: {owner} has no {name}{hint}")


def folder_of(model: Location, weights: bool = False) -> Path:
    """The folder itself, or the cached download of the hub model of that name."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.absolute()
    patterns = ["config.json", "*.py", *TOKENIZER_FILES, *OTHER_FILES]
    patterns += ["model*.safetensors", "model.safetensors.index.json"] if weights else []
    with explained(f"{model} is neither a folder nor a model that the hub serves"):
        return Path(require("huggingface_hub").snapshot_download(model, allow_patterns=patterns))


def origin(config: Any) -> Path | None:
    """The folder that `config` was read from, if it is still there. Nothing is downloaded."""
    if not (name := config.name_or_path):
        return None
    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # it is no hub name
        cached = require("huggingface_hub").try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str):
            return Path(cached).parent
    warnings.warn(f"{name} is gone, so its tokenizer cannot be copied", stacklevel=2)
    return None


def load_tokenizer(model: Location, trust_remote_code: bool = False) -> Any:
    auto, folder = require("transformers").AutoTokenizer, tokenizer_folder(model)
    with explained(f"cannot read the tokenizer of {model}"):
        return auto.from_pretrained(folder, trust_remote_code=bool(trust_remote_code))


def tokenizer_folder(model: Location) -> Path:
    if not _has_tokenizer(folder := folder_of(model)):  # transformers 5 would make an empty one
        raise ConfigError(f"{model} holds no tokenizer")
    return folder


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def load_config(
    model_or_config: Any,
    *,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    **overrides: Any,
) -> Any:
    """A new Hugging Face config, with the tokenizer's token ids and then `overrides`.

    `tokenizer` is one, or its folder or name. By default it is the one in the model's folder.
    """
    config = model_or_config
    if isinstance(model_or_config, str | os.PathLike):
        config = read_config(folder := folder_of(model_or_config), trust_remote_code)
        if tokenizer is None and _has_tokenizer(folder):
            tokenizer = folder
    _check_architecture(getattr(config, "model_type", None), getattr(config, "architectures", None))
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer, trust_remote_code)
    ids = {name: getattr(tokenizer, name, None) for name in TOKEN_IDS}
    return _changed(config, {k: v for k, v in ids.items() if v is not None} | overrides)


def read_config(folder: Path, trust_remote_code: bool = False) -> Any:
    auto = require("transformers").AutoConfig
    with explained(f"cannot read {folder / 'config.json'}"):
        raw = json.loads((folder / "config.json").read_bytes())
        _check_architecture(raw.get("model_type"), raw.get("architectures"))
        return auto.from_pretrained(str(folder), trust_remote_code=bool(trust_remote_code))


def _check_architecture(model_type: Any, architectures: Any) -> None:
    expected = ARCHITECTURES.get(model_type)
    if expected is None or (architectures and list(architectures) != [expected]):
        raise ConfigError(
            f"unknown architecture {architectures or ''} (model_type {model_type!r}); "
            f"the known ones are {', '.join(ARCHITECTURES.values())}"
        )


def _changed(config: Any, overrides: dict[str, Any]) -> Any:
    values = portable(config)
    known = {*values, *config.attribute_map, *TOKEN_IDS, "head_dim", "rope_parameters"}
    refuse_unknown(overrides, known, type(config).__name__)
    if overrides.keys() & _LAYER_KEYS:
        values.pop("layer_types", None)
    with explained(f"{type(config).__name__} refuses {overrides}"):
        changed = type(config).from_dict(_old_spelling(values | overrides))
    changed.name_or_path = config.name_or_path
    return changed


def portable(config: Any) -> dict[str, Any]:
    """The config's values, spelt so that transformers 4 and 5 read the same model."""
    return _old_spelling(config.to_dict())


def _old_spelling(values: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 would pass over 5's names, and silently use its defaults."""
    if rope := dict(values.pop("rope_parameters", None) or {}):
        values["rope_theta"] = rope.pop("rope_theta", values.get("rope_theta"))
        values["rope_scaling"] = None if rope in ({}, {"rope_type": "default"}) else rope
    values["rope_scaling"] = dict(values.get("rope_scaling") or {}) or None
    if values["model_type"] == "qwen3_moe" and "num_local_experts" in values:
        values["num_experts"] = values.pop("num_local_experts")
    if values["model_type"] == "mixtral" and "num_experts" in values:
        values["num_local_experts"] = values.pop("num_experts")
    return values
