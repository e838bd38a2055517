"""The flags of a launch line that `verify` acts on."""

from argparse import ArgumentParser
from typing import Any

from mindspeed_ext import megatron_flags
from mindspeed_ext.dist_train.flags import add_mm_model
from mindspeed_ext.manager.registry import load_features
from mindspeed_ext.process_groups.flags import SIZES

Values = dict[str, Any]
ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
#: Flags under which a sample is documents that are packed into one row.
PACKING = ("sft", "use_varlen_dataset", "dataloader_inter_document_masking")

#: Flags that go unchanged into the field of their name, by the part of `parity.Job` that holds it.
_CARRIED = {
    "model": """normalization layernorm_epsilon layernorm_zero_centered_gamma add_qkv_bias
        apply_residual_connection_post_layernorm qk_layernorm attention_output_gate softmax_type
        apply_query_key_layer_scaling attn_logit_softcapping glu_linear_offset rotary_interleaved
        mtp_loss_scaling_factor freeze_base_model_for_mtp calculate_per_token_loss moe_z_loss_coeff
        moe_router_pre_softmax moe_router_score_function moe_router_enable_expert_bias
        moe_router_topk_scaling_factor moe_apply_probs_on_input moe_shared_expert_gate""",
    "gpt": """position_embedding_type rotary_percent rotary_base rope_scaling rope_scaling_factor
        seq_len_interpolation_factor""",
    "layout": f"""sequence_parallel recompute_granularity recompute_method recompute_modules
        distribute_saved_activations moe_token_dispatcher_type moe_shared_expert_overlap
        {" ".join(ENDS)}""",
    "ddp": "use_distributed_optimizer overlap_grad_reduce overlap_param_gather "
    "average_in_collective",
    "update": "optimizer",
    "optimizer": """optimizer_cpu_offload optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d
        use_precision_aware_optimizer""",
}
CARRIED = {part: names.split() for part, names in _CARRIED.items()}

#: Flags that the tiny job follows in kind, at its own size.
_FOLLOWED = """
    hierarchical_context_parallel_sizes cp_comm_type use_tp_pp_dp_mapping recompute_num_layers
    num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank recompute_activations
    no_overlap_p2p_communication decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers
    num_layers hidden_size ffn_hidden_size num_attention_heads seq_length micro_batch_size swiglu
    global_batch_size group_query_attention num_query_groups window_size window_attn_skip_freq
    no_rope_freq activation_func_clamp_value squared_relu disable_bias_linear mtp_num_layers
    untie_embeddings_and_output_weights use_rotary_position_embeddings num_experts moe_router_topk
    moe_router_num_groups moe_router_group_topk moe_layer_freq moe_ffn_hidden_size
    moe_shared_expert_intermediate_size moe_router_load_balancing_type moe_aux_loss_coeff
    reset_attention_mask
"""
#: All of Megatron's flags that `verify` acts on.
NAMES = {*_FOLLOWED.split(), *PACKING, *SIZES}.union(*CARRIED.values())
NAMES.remove("expert_num_distributed_optimizer_instances")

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


def add_megatron_flags(parser: ArgumentParser) -> None:
    """For `--help`, and for the releases before 0.19, whose wheels have no parser."""
    megatron_flags.add_flags(parser, NAMES)
    usual = megatron_flags.DEFAULTS | {"moe_token_dispatcher_type": "allgather"}
    parser.set_defaults(**{name: usual.get(name) for name in NAMES})
