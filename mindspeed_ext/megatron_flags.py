"""Our one copy of Megatron's flags, for the code that runs without Megatron.

A test holds each spelling, type, choice and default against the parser of every release.
"""

from argparse import ArgumentParser
from collections.abc import Iterable
from typing import Any

from mindspeed_ext.utils.flags import flag

_SWITCHES = """
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split add_qkv_bias
    apply_query_key_layer_scaling apply_residual_connection_post_layernorm async_save
    attention_output_gate average_in_collective batch_invariant_mode bf16 calculate_per_token_loss
    create_all_gather_group create_attention_mask_in_dataloader dataloader_inter_document_masking
    defer_embedding_wgrad_compute delay_wgrad_compute disable_bias_linear
    dist_ckpt_optim_fully_reshardable distribute_saved_activations dynamic_context_parallel
    enable_cuda_graph enable_mhc_connections exit_signal_handler external_cuda_graph
    fine_grained_activation_offloading finetune fp16 fp32_residual_connection fp8_param_gather
    freeze_all_layers freeze_base_model_for_mtp full_validation group_query_attention
    hybrid_context_parallel init_model_with_meta_device inprocess_restart
    layernorm_zero_centered_gamma log_energy log_max_attention_logit log_params_norm log_progress
    moe_apply_probs_on_input moe_enable_deepep moe_paged_stash moe_router_enable_expert_bias
    moe_router_pre_softmax moe_shared_expert_gate moe_shared_expert_overlap moe_use_upcycling
    multi_latent_attention multiple_validation_sets nccl_ub no_load_optim no_load_rng
    no_overlap_p2p_communication no_save_optim no_save_rng openai_gelu optimizer_cpu_offload
    optimizer_cuda_graph overlap_cpu_optimizer_d2h_h2d overlap_grad_reduce
    overlap_moe_expert_parallel_comm overlap_param_gather overlap_param_gather_with_optimizer_step
    perform_rl_step qk_clip qk_layernorm quick_geglu recompute_activations record_memory_history
    reset_attention_mask rope_scaling rotary_interleaved sequence_parallel sft squared_relu swiglu
    te_rng_tracker test_mode tp_comm_overlap untie_embeddings_and_output_weights use_checkpoint_args
    use_custom_fsdp use_distributed_optimizer use_legacy_models use_megatron_fsdp
    use_persistent_ckpt_worker use_precision_aware_optimizer use_rotary_position_embeddings
    use_sharp use_torch_fsdp2 use_tp_pp_dp_mapping use_varlen_dataset
"""
_INTEGERS = """
    ckpt_step context_parallel_size cpu_offloading_num_layers decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers encoder_pipeline_model_parallel_size eval_micro_batch_size
    expert_model_parallel_size expert_num_distributed_optimizer_instances
    expert_tensor_parallel_num_weight_shards expert_tensor_parallel_size ffn_hidden_size
    global_batch_size gpu_sniff_test_interval hidden_size
    hierarchical_context_parallel_sizes iterations_to_skip kv_channels make_vocab_size_divisible_by
    max_position_embeddings megatron_fsdp_version micro_batch_size moe_ffn_hidden_size
    moe_router_group_topk moe_router_num_groups moe_router_topk moe_shared_expert_intermediate_size
    mtp_num_layers num_attention_heads num_distributed_optimizer_instances num_experts num_layers
    num_layers_per_virtual_pipeline_stage num_query_groups num_virtual_stages_per_pipeline_rank
    override_ckpt_iteration padded_vocab_size pipeline_model_parallel_size
    pipeline_model_parallel_split_rank recompute_num_layers rotary_base save_retain_interval
    seq_len_interpolation_factor seq_length tensor_model_parallel_size
    tensor_parallel_num_weight_shards vocab_size
"""
_FLOATS = """
    activation_func_clamp_value attn_logit_softcapping glu_linear_offset layernorm_epsilon
    moe_aux_loss_coeff moe_expert_capacity_factor moe_router_topk_scaling_factor moe_z_loss_coeff
    mtp_loss_scaling_factor optimizer_offload_fraction rope_scaling_factor rotary_percent
"""
_TEXTS = """
    async_strategy attention_backend attention_cp_layout ckpt_convert_format ckpt_format
    cp_comm_type cuda_graph_impl dataloader_save dataloader_type exp_avg_dtype exp_avg_sq_dtype
    experimental_attention_variant expert_data_parallel_sharding_strategy fp4 fp8 load
    main_params_dtype moe_layer_freq moe_router_dtype moe_router_load_balancing_type
    moe_router_score_function moe_token_dispatcher_type nccl_communicator_config_path no_rope_freq
    non_persistent_ckpt_type normalization optimizer outer_dp_sharding_strategy
    pipeline_model_parallel_comm_backend pipeline_model_parallel_layout position_embedding_type
    recompute_granularity recompute_method recompute_modules save sequence_packing_scheduler
    softmax_type symmetric_ar_type te_precision_config_file transformer_impl window_attn_skip_freq
    window_size
"""
#: The type of each flag's value, or of each of its values.
TYPES: dict[str, type] = {
    name: kind
    for kind, names in ((bool, _SWITCHES), (int, _INTEGERS), (float, _FLOATS), (str, _TEXTS))
    for name in names.split()
}
_NARGS = {
    "cp_comm_type": "+",
    "hierarchical_context_parallel_sizes": "+",
    "iterations_to_skip": "+",
    "moe_aux_loss_coeff": "+",
    "moe_router_load_balancing_type": "+",
    "recompute_modules": "*",
}
#: What any release takes.
CHOICES = {
    "moe_router_dtype": ("fp32", "fp64"),
    "moe_token_dispatcher_type": ("allgather", "alltoall", "alltoall_seq", "flex"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "recompute_granularity": ("full", "selective"),
    "recompute_method": ("uniform", "block"),
}
#: The defaults that we rely on. All releases agree on them.
DEFAULTS: dict[str, Any] = {
    "create_attention_mask_in_dataloader": True,
    "make_vocab_size_divisible_by": 128,
    "moe_aux_loss_coeff": 0.0,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_router_topk": 2,
    "mtp_loss_scaling_factor": 0.1,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "tensor_model_parallel_size": 1,
}
_SPELLINGS = {
    "average_in_collective": "--ddp-average-in-collective",
    "create_attention_mask_in_dataloader": "--no-create-attention-mask-in-dataloader",
    "fp4": "--fp4-format",
    "fp8": "--fp8-format",
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "nccl_ub": "--use-nccl-ub",
    "rope_scaling": "--use-rope-scaling",
    "seq_len_interpolation_factor": "--rotary-seq-len-interpolation-factor",
}
#: The arguments that turn on CUDA graphs.
CUDA_GRAPHS = "cuda_graph_impl enable_cuda_graph external_cuda_graph optimizer_cuda_graph"
#: Fields of Megatron's configs, and parameters of its initializer, that have no flag of their name.
_WITHOUT_FLAG = """
    dsa_indexer_clip_grad fused_single_qkv_rope local_world_size
    num_microbatches_with_partial_activation_checkpoints num_moe_experts rank_offset
    virtual_pipeline_model_parallel_size
"""


def spelling(name: str) -> str:
    """How a user writes the argument `name`, Megatron's or ours."""
    return name if name in _WITHOUT_FLAG.split() else _SPELLINGS.get(name, flag(name))


def add_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    """A flag with a value gets None when it is not given."""
    add = parser.add_argument_group("Megatron's flags").add_argument
    for name in sorted(names):
        if TYPES[name] is bool:
            action = "store_false" if DEFAULTS.get(name) else "store_true"
            add(spelling(name), dest=name, action=action)
        else:
            options: Any = {"nargs": _NARGS.get(name), "choices": CHOICES.get(name)}
            add(spelling(name), dest=name, type=TYPES[name], metavar="X", **options)
