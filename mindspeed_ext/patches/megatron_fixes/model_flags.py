"""Model flags that Megatron accepts, while it builds the model with another value."""

import copy
import importlib
import inspect
from argparse import Namespace
from typing import Any

import torch

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_UTILS = "megatron.training.argument_utils"
#: Arguments of GPTModel that entry scripts leave out, and the flags that they stand for.
_ROPE_FLAGS = {
    "rope_scaling_factor": "rope_scaling_factor",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}


def drop_single_virtual_stage(args: Namespace) -> None:
    """As later releases do. 0.12.1 would run its interleaved schedule on one chunk, and fail."""
    layers = args.num_layers_per_virtual_pipeline_stage or 0
    is_whole_stage = layers * args.pipeline_model_parallel_size == args.num_layers
    if args.num_virtual_stages_per_pipeline_rank == 1 or is_whole_stage:
        args.num_layers_per_virtual_pipeline_stage = None
        args.num_virtual_stages_per_pipeline_rank = None


@PATCHES.wrap(
    "megatron.core.models.gpt.gpt_model.GPTModel.__init__",
    reason="Entry scripts drop two RoPE flags, and an unknown kind of position gives none.",
)
def with_position_flags(original: Call, model: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    for name, flag in _ROPE_FLAGS.items():
        if (value := getattr(settings.get(), flag, None)) is not None:
            call.arguments.setdefault(name, value)
    original(*call.args, **call.kwargs)
    kind = model.position_embedding_type
    known = ("learned_absolute", "rope", "none")
    if kind not in known and not hasattr(model, "rotary_pos_emb"):
        raise ConfigError(f"the GPT of megatron-core {release.version()} has no {kind} positions")


@PATCHES.wrap(
    f"{_UTILS}.gpt_config_from_args",
    reason="Megatron drops `--rope-scaling-factor`.",
    since=changes.MODEL_CONFIGS,
    until="0.21",
)
def with_rope_scaling_factor(original: Call, *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    config.rope_scaling_factor = bind(original, args, kwargs).arguments["args"].rope_scaling_factor
    return config


@PATCHES.wrap(
    "megatron.training.arguments.core_transformer_config_from_args",
    moved={changes.CONFIG_IN_ARGUMENT_UTILS: f"{_UTILS}.core_transformer_config_from_args"},
    reason="Megatron drops `--openai-gelu`, and fails on `--init-method-xavier-uniform`.",
)
def with_dropped_flags(original: Call, args: Any, *rest: Any, **kwargs: Any) -> Any:
    from megatron.core.transformer.utils import openai_gelu

    if args.init_method_xavier_uniform:
        args = copy.copy(args)
        args.init_method_xavier_uniform = False
        args.init_method = args.output_layer_init_method = torch.nn.init.xavier_uniform_
    config = original(args, *rest, **kwargs)
    if args.openai_gelu and not config.bias_activation_fusion:  # the fused GELU is OpenAI's
        config.activation_func = openai_gelu
    return config


@PATCHES.wrap(
    "megatron.core.transformer.transformer_config.TransformerConfig.__post_init__",
    reason="Fused and overlapped activations drop the clamp and the offset or refuse experts' "
    "biases, and pipeline stages would round an fp32 residual.",
)
def keep_options_in_effect(original: Call, config: Any, *args: Any, **kwargs: Any) -> None:
    clamps = getattr(config, "activation_func_clamp_value", None) is not None
    is_variant = clamps or vars(config).get("glu_linear_offset")
    if is_variant:
        config.moe_shared_expert_overlap &= release.has(changes.OVERLAPPED_GLU_VARIANTS)
    has_expert_biases = config.num_moe_experts and config.add_bias_linear
    is_quick = getattr(config.activation_func, "__name__", "") == "quick_gelu"
    if is_variant or (has_expert_biases and config.gated_linear_unit):
        config.bias_activation_fusion &= is_quick
    if config.fp32_residual_connection and config.pipeline_dtype is not None:
        config.pipeline_dtype = torch.float32
    original(config, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.models.gpt.gpt_layer_specs.get_gpt_layer_local_spec",
    reason="The builders of dense models drop `--qk-l2-norm` on the way here.",
    since="0.16",
    when=lambda: getattr(settings.get(), "qk_l2_norm", False),
)
def with_qk_l2_norm(original: Call, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "qk_l2_norm": True})


@PATCHES.wrap(
    "megatron.core.transformer.spec_utils.import_module",
    reason="A `--spec` that cannot be imported gives the default layers.",
)
def require_spec(original: Call, module_path: Any, *args: Any, **kwargs: Any) -> Any:
    if len(module_path) != 2:
        raise ConfigError(f"--spec takes a module and a name in it, not {' '.join(module_path)}")
    module, name = module_path
    try:
        getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"--spec {module} {name} cannot be imported: {error}") from error
    return original(module_path, *args, **kwargs)
