"""The TransformerConfig fields that make Megatron compute a Hugging Face model's function."""

import copy
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import source

#: Megatron's name for each value that means the same on both sides.
RENAMED = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "layernorm_epsilon": "rms_norm_eps",
    "moe_router_topk": "num_experts_per_tok",
}
_QWEN_SIZES = {"num_moe_experts": "num_experts", "moe_ffn_hidden_size": "moe_intermediate_size"}
#: The same for the experts' sizes, by `model_type`.
EXPERT_SIZES = {
    "mixtral": {"num_moe_experts": "num_local_experts", "moe_ffn_hidden_size": "intermediate_size"},
    "qwen2_moe": _QWEN_SIZES,
    "qwen3_moe": _QWEN_SIZES,
}
_FIXED = {
    "normalization": "RMSNorm",
    "layernorm_zero_centered_gamma": False,
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "rotary_interleaved": False,
    "apply_residual_connection_post_layernorm": False,
}
#: These change the function and no weight's shape. The values are Megatron's defaults.
_UNUSED = {
    "activation_func_clamp_value": None,
    "attn_logit_softcapping": None,
    "glu_linear_offset": 0.0,
    "no_rope_freq": None,
    "qk_l2_norm": False,
    "softmax_type": "vanilla",
    "use_mup": False,
}
_UNUSED_BY_EXPERTS = {
    "moe_apply_probs_on_input": False,
    "moe_router_group_topk": None,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
}
_ROPE_KINDS = ("default", "linear", "llama3", "yarn")


def fields(config: Any) -> dict[str, Any]:
    values = source.portable(config)
    values["head_dim"] = head_size(config)
    _refuse_variants(values)
    _check_numbers(values)
    kind = values["model_type"]
    # Scaling the rotated queries and keys, as YaRN does, is scaling the scores by the square.
    gain = rope(config)[1]
    return {
        **_FIXED,
        **{ours: values[theirs] for ours, theirs in RENAMED.items() if theirs in values},
        "add_bias_linear": kind == "llama" and values["mlp_bias"],
        "add_qkv_bias": kind == "qwen2" or (kind == "qwen2_moe" and values.get("qkv_bias", True)),
        "qk_layernorm": kind.startswith("qwen3"),
        "softmax_scale": None if gain == 1 else gain**2 * values["head_dim"] ** -0.5,
        **_window(values),
        **_experts(values),
    }


def require_match(ours: Any, config: Any, what: str, but: tuple[str, ...] = ()) -> None:
    """Refuse a TransformerConfig that is another model than the Hugging Face `config`."""
    wanted = _UNUSED | fields(config)
    if wanted["num_moe_experts"]:
        wanted |= _UNUSED_BY_EXPERTS
    if wanted["window_size"]:
        wanted.setdefault("window_attn_skip_freq", None)
    if wanted["add_bias_linear"]:  # it implies the other
        del wanted["add_qkv_bias"]
    differences = [
        f"{name} is {getattr(ours, name)!r}, not {value!r}"
        for name, value in wanted.items()
        if name not in but and _plain(getattr(ours, name, value)) != _plain(value)
    ]
    if differences:
        raise ConfigError(f"the model does not match {what}: its " + "; ".join(differences))


def require_same_rope(chunk: Any, config: Any) -> None:
    rotary, wanted = getattr(chunk, "rotary_pos_emb", None), rope(config)[0]
    if rotary is not None and rotary.inv_freq.shape == wanted.shape:
        ours = rotary.inv_freq.cpu() / (rotary.seq_len_interpolation_factor or 1)
        if torch.allclose(ours, wanted, rtol=1e-4, atol=0):
            return
    raise ConfigError("the model's RoPE is not the config's rope_theta and rope_scaling")


def _plain(value: Any) -> Any:
    """A layer pattern of all ones is also spelt 1, which gives checkpoints the usual keys."""
    if isinstance(value, list | tuple):
        return 1 if set(value) == {1} else list(value)
    return value


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope(config: Any) -> tuple[torch.Tensor, float]:
    """The frequencies, and the gain on queries and keys."""
    values, size = source.portable(config), head_size(config)
    scaling = values["rope_scaling"] or {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in _ROPE_KINDS:
        raise ConfigError(f"RoPE scaling {kind!r} is not supported, only {', '.join(_ROPE_KINDS)}")
    if kind == "default":
        return 1 / values["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    config = copy.deepcopy(config)
    config.head_dim = size
    with source.explained(f"cannot use the RoPE scaling {scaling}"):
        compute = source.require("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS[kind]
        frequencies, gain = compute(config, "cpu")
    return frequencies, gain


def _check_numbers(values: dict[str, Any]) -> None:
    """transformers 4 takes any JSON value."""
    sizes = [name for name in RENAMED.values() if name != "rms_norm_eps"]
    for name in (*sizes, "vocab_size", *EXPERT_SIZES.get(values["model_type"], {}).values()):
        if not (isinstance(value := values.get(name, 1), int) and value > 0):
            raise ConfigError(f"{name} is {value!r}, not a positive integer")
    for name in ("attention_dropout", "rms_norm_eps"):
        if not (isinstance(value := values[name], int | float) and 0 <= value < 1):
            raise ConfigError(f"{name} is {value!r}, not a number from 0 to below 1")


def _refuse_variants(values: dict[str, Any]) -> None:
    kind, rotary = values["model_type"], values | (values["rope_scaling"] or {})
    biases = (values.get("attention_bias", False), kind == "llama" and values["mlp_bias"])
    variants = {
        "quantization_config": values.get("quantization_config"),
        f"hidden_act {values['hidden_act']!r}": values["hidden_act"] not in ("silu", "swish"),
        "partial_rotary_factor": rotary.get("partial_rotary_factor") not in (None, 1),
        "one of attention_bias and mlp_bias without the other": (
            kind in ("llama", "qwen3", "qwen3_moe") and biases[0] != biases[1]
        ),
        # Megatron would add the noise in evaluation too.
        "router_jitter_noise (override it with 0)": values.get("router_jitter_noise"),
        # transformers 4 and 5 disagree on which of its layers slide.
        "use_sliding_window": kind == "qwen2_moe" and values["use_sliding_window"],
    }
    if refused := [name for name, present in variants.items() if present]:
        raise ConfigError(f"a {kind} model with {', '.join(refused)} is not supported")


def _window(values: dict[str, Any]) -> dict[str, Any]:
    kind, width = values["model_type"], values.get("sliding_window")
    sliding = [int(kind == "mixtral" or bool(values.get("use_sliding_window")))]
    if kind in ("qwen2", "qwen3"):
        sliding = [int(layer == "sliding_attention") for layer in values["layer_types"]]
    if kind == "llama" or not (width and any(sliding)):
        return {"window_size": None}
    window = {"window_size": (width - 1, 0)}
    if all(sliding):
        return window
    if not hasattr(TransformerConfig, "window_attn_skip_freq"):
        raise ConfigError("a sliding window in only some layers needs megatron-core 0.16 or later")
    return window | {"window_attn_skip_freq": sliding}


def _experts(values: dict[str, Any]) -> dict[str, Any]:
    kind = values["model_type"]
    if kind not in EXPERT_SIZES:
        return {"num_moe_experts": None}
    sizes = {ours: values[theirs] for ours, theirs in EXPERT_SIZES[kind].items()}
    if kind == "mixtral":
        return sizes | {"moe_router_pre_softmax": False}
    dense, step = values["mlp_only_layers"], values["decoder_sparse_step"]
    layers = range(values["num_hidden_layers"])
    shared = kind == "qwen2_moe"
    return {
        **sizes,
        "moe_layer_freq": _plain([int(i not in dense and (i + 1) % step == 0) for i in layers]),
        # A softmax over the chosen experts alone is the normalised one.
        "moe_router_pre_softmax": not values["norm_topk_prob"],
        "moe_shared_expert_intermediate_size": (
            values["shared_expert_intermediate_size"] if shared else None
        ),
        "moe_shared_expert_gate": shared,
    }
