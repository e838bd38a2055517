"""The flags of a launch line that `verify` acts on."""

from argparse import ArgumentParser
from typing import Any

from mindspeed_ext.dist_train.flags import add_mm_model
from mindspeed_ext.manager.registry import load_features
from mindspeed_ext.process_groups.flags import SIZES
from mindspeed_ext.utils.flags import flag

Values = dict[str, Any]
ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_ON: dict[str, Any] = {"action": "store_true", "default": None}
_COUNT: dict[str, Any] = {"type": int}
_NUMBER: dict[str, Any] = {"type": float}
#: Flags under which a sample is documents that are packed into one row.
PACKING = ("sft", "use_varlen_dataset", "dataloader_inter_document_masking")

#: Flags that go unchanged into the field of their name, by the part of `parity.Job` that holds it.
CARRIED: dict[str, dict[str, dict[str, Any]]] = {
    "model": {
        "normalization": {"choices": ("LayerNorm", "RMSNorm"), "default": "LayerNorm"},
        "layernorm_epsilon": _NUMBER,
        "layernorm_zero_centered_gamma": _ON,
        "apply_residual_connection_post_layernorm": _ON,
        "add_qkv_bias": _ON,
        "qk_layernorm": _ON,
        "attention_output_gate": _ON,
        "apply_query_key_layer_scaling": _ON,
        "softmax_type": {},
        "attn_logit_softcapping": _NUMBER,
        "glu_linear_offset": _NUMBER,
        "rotary_interleaved": _ON,
        "mtp_loss_scaling_factor": {"type": float, "default": 0.1},
        "freeze_base_model_for_mtp": _ON,
        "calculate_per_token_loss": _ON,
        "moe_router_pre_softmax": _ON,
        "moe_router_score_function": {},
        "moe_router_enable_expert_bias": _ON,
        "moe_router_topk_scaling_factor": _NUMBER,
        "moe_apply_probs_on_input": _ON,
        "moe_z_loss_coeff": _NUMBER,
        "moe_shared_expert_gate": _ON,
    },
    "gpt": {
        "position_embedding_type": {"default": "learned_absolute"},
        "rotary_percent": _NUMBER,
        "rotary_base": _COUNT,
        "rope_scaling": _ON,
        "rope_scaling_factor": _NUMBER,
        "seq_len_interpolation_factor": _COUNT,
    },
    "layout": {
        "sequence_parallel": _ON,
        "recompute_granularity": {"choices": ("full", "selective")},
        "recompute_method": {"choices": ("uniform", "block")},
        "recompute_modules": {"nargs": "*"},
        "distribute_saved_activations": _ON,
        "moe_token_dispatcher_type": {"default": "allgather"},  # where Megatron has no parser
        "moe_shared_expert_overlap": _ON,
        **dict.fromkeys(ENDS, _ON),
    },
    "ddp": {
        "use_distributed_optimizer": _ON,
        "overlap_grad_reduce": _ON,
        "overlap_param_gather": _ON,
        "average_in_collective": _ON,
    },
    "update": {"optimizer": {"choices": ("adam", "sgd")}},
    "optimizer": {
        "optimizer_cpu_offload": _ON,
        "optimizer_offload_fraction": _NUMBER,
        "overlap_cpu_optimizer_d2h_h2d": _ON,
        "use_precision_aware_optimizer": _ON,
    },
}

#: Flags that the tiny job follows in kind, at its own size.
_FOLLOWED: dict[str, dict[str, Any]] = {
    **{name: _COUNT for name in SIZES if name != "expert_num_distributed_optimizer_instances"},
    "hierarchical_context_parallel_sizes": {"type": int, "nargs": "+"},
    "cp_comm_type": {"nargs": "+"},
    "use_tp_pp_dp_mapping": _ON,
    "num_layers_per_virtual_pipeline_stage": _COUNT,
    "num_virtual_stages_per_pipeline_rank": _COUNT,
    "no_overlap_p2p_communication": _ON,
    "decoder_first_pipeline_num_layers": _COUNT,
    "decoder_last_pipeline_num_layers": _COUNT,
    "recompute_num_layers": _COUNT,
    "recompute_activations": _ON,
    "num_layers": _COUNT,
    "hidden_size": _COUNT,
    "ffn_hidden_size": _COUNT,
    "num_attention_heads": _COUNT,
    "seq_length": _COUNT,
    "micro_batch_size": _COUNT,
    "global_batch_size": _COUNT,
    "group_query_attention": _ON,
    "num_query_groups": _COUNT,
    "window_size": {},
    "window_attn_skip_freq": {},
    "no_rope_freq": {},
    "activation_func_clamp_value": _NUMBER,
    "swiglu": _ON,
    "squared_relu": _ON,
    "disable_bias_linear": _ON,
    "untie_embeddings_and_output_weights": _ON,
    "use_rotary_position_embeddings": _ON,
    "num_experts": _COUNT,
    "moe_router_topk": _COUNT,
    "moe_router_num_groups": _COUNT,
    "moe_router_group_topk": _COUNT,
    "moe_layer_freq": {},
    "moe_ffn_hidden_size": _COUNT,
    "moe_shared_expert_intermediate_size": _COUNT,
    "moe_router_load_balancing_type": {"nargs": "+", "default": "aux_loss"},
    "moe_aux_loss_coeff": {"type": float, "nargs": "+", "default": 0.0},
    "mtp_num_layers": _COUNT,
    "reset_attention_mask": _ON,
    **dict.fromkeys(PACKING, _ON),
}

#: Other spellings, which Megatron's parser has in some release.
_ALIASES = {
    "layernorm_zero_centered_gamma": ["--apply-layernorm-1p"],
    "layernorm_epsilon": ["--norm-epsilon"],
    "rope_scaling": ["--use-rope-scaling"],
    "seq_len_interpolation_factor": ["--rotary-seq-len-interpolation-factor"],
    "average_in_collective": ["--ddp-average-in-collective"],
}

#: Flags that make another kind of model or sharding, about which our result would say nothing.
OTHER_MODELS = (
    "--multi-latent-attention",
    "--experimental-attention-variant",
    "--hybrid-layer-pattern",
    "--hybrid-override-pattern",
    "--heterogeneous-layers-config-path",
    "--expert-num-distributed-optimizer-instances",
    "--pipeline-model-parallel-layout",
    "--use-megatron-fsdp",
    "--use-custom-fsdp",
    "--use-torch-fsdp2",
)


def add_our_flags(parser: ArgumentParser) -> list[str]:
    """Add every feature's flags, and return their names."""
    for feature in load_features():
        feature.register_args(parser)
    add_mm_model(parser)
    return [action.dest for action in parser._actions if action.dest != "help"]


def _options() -> dict[str, dict[str, Any]]:
    return {name: x for table in (*CARRIED.values(), _FOLLOWED) for name, x in table.items()}


def spellings() -> dict[str, list[str]]:
    """Megatron's flags that `verify` acts on, by our name for their value."""
    return {name: [flag(name), *_ALIASES.get(name, ())] for name in _options()}


def add_megatron_flags(parser: ArgumentParser) -> None:
    add, names = parser.add_argument_group("Megatron's flags").add_argument, spellings()
    for name, options in _options().items():
        shown: Values = {} if options is _ON or "choices" in options else {"metavar": "X"}
        add(*names[name], **options, **shown)
