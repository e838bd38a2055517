"""A TransformerConfig for a Hugging Face model, on the current process groups."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import architecture, recompute, source

_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: ("float32", "fp32"),
        torch.bfloat16: ("bfloat16", "bf16"),
        torch.float16: ("float16", "fp16"),
    }.items()
    for name in (dtype, *names)
}


@dataclasses.dataclass
class ModelConfig(TransformerConfig):
    """Also holds what Megatron leaves to GPTModel's arguments and to the tokenizer."""

    hf_config: Any = dataclasses.field(default=None, repr=False)
    vocab_size: int = 0
    max_position_embeddings: int = 0
    share_embeddings_and_output_weights: bool = False
    rotary_base: float = 10000
    rope_scaling: dict[str, Any] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    #: Older releases have no such fields.
    moe_shared_expert_gate: bool = False
    transformer_impl: str = "local"


#: The fields above that repeat the Hugging Face config, with their names there.
_REPEATED = {
    **{name: name for name in ("vocab_size", "max_position_embeddings", "rope_scaling")},
    **{name: name for name in source.TOKEN_IDS},
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "rotary_base": "rope_theta",
}


def transformer_config(
    model_or_config: Any,
    dtype: torch.dtype | str,
    *,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    gradient_checkpointing: bool | None = None,
    gradient_checkpointing_kwargs: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> ModelConfig:
    """The config for a folder, a hub name or a Hugging Face config.

    `overrides` are TransformerConfig's fields. The parallel sizes default to the current groups'.
    """
    overrides, shared = _split(overrides)
    config = source.load_config(
        model_or_config, tokenizer=tokenizer, trust_remote_code=trust_remote_code, **shared
    )
    config = _with_experts(config, overrides)
    values = source.portable(config)
    with source.explained(f"cannot convert this {config.model_type} config"):
        fields = architecture.fields(config) | _training(values) | _precision(dtype)
    fields |= group_sizes(bool(fields["num_moe_experts"]))
    fields |= {ours: values.get(theirs) for ours, theirs in _REPEATED.items()}
    if gradient_checkpointing is None:
        gradient_checkpointing = values.get("gradient_checkpointing", False)
    if gradient_checkpointing and overrides.get("recompute_granularity", "full") == "full":
        fields |= recompute.fields(gradient_checkpointing_kwargs or {}, fields["num_layers"])
    fields |= overrides
    if fields["num_moe_experts"]:  # Megatron refuses to train experts under TP without it
        fields.setdefault("sequence_parallel", fields.get("tensor_model_parallel_size", 1) > 1)
    with source.explained(f"Megatron refuses this {config.model_type} model"):
        if isinstance(backend := fields.get("attention_backend"), str):
            fields["attention_backend"] = AttnBackend[backend]
        result = ModelConfig(hf_config=config, **fields)
    if gradient_checkpointing:
        recompute.check(result)
    return result


def _split(overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for Megatron alone, and those that the Hugging Face config must follow."""
    known = {field.name for field in dataclasses.fields(ModelConfig) if field.init} - {"hf_config"}
    known |= vars(settings.get()).keys()  # a TransformerConfig takes the flags that are in force
    source.refuse_unknown(overrides, known, "TransformerConfig")
    shared = architecture.RENAMED | _REPEATED
    return (
        {name: value for name, value in overrides.items() if name not in shared},
        {shared[name]: value for name, value in overrides.items() if name in shared},
    )


def _with_experts(config: Any, overrides: dict[str, Any]) -> Any:
    """The config, following the overrides of the experts' sizes, which each family names anew."""
    theirs = architecture.EXPERT_SIZES.get(config.model_type, {})
    sizes = {name: overrides[ours] for ours, name in theirs.items() if ours in overrides}
    return source.load_config(config, **sizes) if sizes else config


def _training(values: dict[str, Any]) -> dict[str, Any]:
    balanced = values.get("output_router_logits")  # without it, transformers adds no such loss
    return {
        "hidden_dropout": 0.0,
        "attention_dropout": values["attention_dropout"],
        "init_method_std": values["initializer_range"],
        "moe_token_dispatcher_type": "alltoall",
        "moe_aux_loss_coeff": values.get("router_aux_loss_coef", 0.0) if balanced else 0.0,
    }


def _precision(name: torch.dtype | str) -> dict[str, Any]:
    dtype = as_dtype(name)
    halves = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    return {"params_dtype": dtype, "pipeline_dtype": dtype, **halves}


def as_dtype(name: torch.dtype | str) -> torch.dtype:
    if name not in _DTYPES:
        raise ConfigError(f"dtype is {name!r}, not float32, bfloat16 or float16")
    return _DTYPES[name]


def group_sizes(experts: bool) -> dict[str, int | None]:
    """TransformerConfig's parallel sizes, as the groups have them; none before the groups exist."""
    if not parallel_state.model_parallel_is_initialized():
        return {}
    axes = ["tensor_model", "pipeline_model", "virtual_pipeline_model", "context"]
    axes += ["expert_model", "expert_tensor"] if experts else []
    return {
        f"{axis}_parallel_size": getattr(parallel_state, f"get_{axis}_parallel_world_size")()
        for axis in axes
    }
