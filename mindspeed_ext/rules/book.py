"""The rules. `rule.py` explains the conditions, and `make docs` writes docs/compatibility.md."""

from mindspeed_ext.high_availability import flags as replicas
from mindspeed_ext.megatron_flags import CUDA_GRAPHS
from mindspeed_ext.patches import changes
from mindspeed_ext.rules.rule import Topic
from mindspeed_ext.tensor_parallel_2d.flags import OVERLAPS
from mindspeed_ext.utils.flags import flag

_DYNAMIC_CP = "hybrid_context_parallel dynamic_context_parallel"
_FSDP = "use_torch_fsdp2 use_custom_fsdp use_megatron_fsdp"
_EP, _ETP, _TP = (f"{x}_parallel_size" for x in ("expert_model", "expert_tensor", "tensor_model"))
_OTHER_OPTIMIZER = "optimizer!=adam|sgd"

WITHOUT_TE = Topic(
    "Without Transformer Engine", "lacks=transformer_engine", "{} needs transformer_engine on CUDA"
)
WITHOUT_TE.refuse(
    """fp8 fp8_param_gather fp4 tp_comm_overlap delay_wgrad_compute cpu_offloading_num_layers
    fine_grained_activation_offloading te_precision_config_file symmetric_ar_type use_legacy_models
    defer_embedding_wgrad_compute qk_clip log_max_attention_logit recompute_modules=moe_act
    transformer_impl!=local|transformer_engine""",
    "Megatron's local layers do not implement it",
)
WITHOUT_TE.refuse("multi_latent_attention", "on local layers, its gradients are wrong under TP")
WITHOUT_TE.refuse(
    "use_precision_aware_optimizer",
    "only its fused Adam, and --optimizer-cpu-offload, serve the flag",
    when="not optimizer_cpu_offload",
)

DEVICES = Topic("Devices and packages", says="{} needs CUDA")
DEVICES.refuse(
    f"""{CUDA_GRAPHS} nccl_ub use_sharp log_energy record_memory_history gpu_sniff_test_interval
    use_persistent_ckpt_worker""",
    "Megatron calls NVIDIA's runtime or libraries for it",
    when="device!=cuda",
)
_BY_STAGE_2 = "--zero-stage 2 takes its place"
DEVICES.refuse("use_torch_fsdp2 use_custom_fsdp", _BY_STAGE_2, "device!=cuda")
DEVICES.refuse("use_megatron_fsdp", _BY_STAGE_2, "device!=cuda not zero_stage=2")
DEVICES.refuse(
    "moe_token_dispatcher_type=flex",
    "its kernels are NVIDIA's; use alltoall or allgather",
    when="device!=cuda",
)
_KERNELS = "it runs that package's kernels"
DEVICES.refuse(
    "batch_invariant_mode moe_paged_stash", _KERNELS, "lacks=triton", "{} needs triton on CUDA"
)
DEVICES.refuse("moe_enable_deepep", _KERNELS, "lacks=deep_ep", "{} needs deep_ep on CUDA")
DEVICES.refuse(
    "moe_router_dtype=fp64", "an NPU would compute in fp32", "device=npu", "{} is refused"
)

MODEL = Topic("Model flags")
_ACTIVATIONS = ("swiglu", "squared_relu", "quick_geglu", "openai_gelu")
for _next, _first in enumerate(_ACTIVATIONS[:-1], 1):
    _says = flag(_first) + " and {} each choose the activation"
    MODEL.refuse(" ".join(_ACTIVATIONS[_next:]), "Megatron would drop one of them", _first, _says)
MODEL.refuse(
    "num_query_groups!=1|$num_attention_heads",
    "without it, every head has its own keys",
    when="group_query_attention=False",
    says="{} needs --group-query-attention",
)
_IDLE = "the operator would have nothing to do"
MODEL.refuse(
    "use_fused_rmsnorm", _IDLE, "normalization!=RMSNorm", "{} needs --normalization RMSNorm"
)
MODEL.refuse("use_fused_swiglu", _IDLE, "swiglu=False", "{} needs --swiglu")
MODEL.refuse(
    "use_fused_rotary_pos_emb",
    _IDLE,
    when="position_embedding_type!=rope|yarn|mrope not use_rotary_position_embeddings",
    says="{} needs --position-embedding-type rope",
)

DOCUMENTS = Topic("Documents", "reset_attention_mask", "{} ignores --reset-attention-mask")
DOCUMENTS.refuse("experimental_attention_variant", "it would attend across documents")
DOCUMENTS.refuse(
    "transformer_impl", "its attention is only causal; pass --transformer-impl local", "te_layers"
)

LAYOUT = Topic("Rank layout")
LAYOUT.refuse(
    """expert_parallel_order hccl_group_buffer_adaptive context_parallel_algo ulysses_degree_in_cp
    cp_window_size!=1 use_cp_send_recv_overlap tp_2d use_nd_matmul dist_train
    enable_high_availability""",
    "our layout lacks the axis of ranks that those add",
    when="other_axes",
    says="{} does not support encoder pipelines or GTP",
)
LAYOUT.refuse(
    "expert_parallel_order",
    "at EP 1, Megatron reduces expert gradients over the dense DP group",
    when="moves_experts ep_size=1",
    says="{} moves expert TP, which needs EP above 1",
)
LAYOUT.refuse(
    "ckpt_format=torch",
    "its files go by dense TP rank, which mixes up expert shards. Use --ckpt-format torch_dist",
    when="moves_experts has_checkpoints",
    says="{} cannot hold a job whose --expert-parallel-order moves expert TP",
)
LAYOUT.refuse(
    "moe_token_dispatcher_type=flex",
    "it needs expert TP inside EP. Use alltoall or allgather",
    when="ep_inside_tp",
    says="the flex token dispatcher does not support this --expert-parallel-order",
)

CP = Topic(
    "Context parallelism", says="context parallelism without Transformer Engine does not support {}"
)
_OUR_CP = "context_parallel_size>1 local_layers"
CP.refuse(_DYNAMIC_CP, "all microbatches use one group", "local_layers")
CP.refuse("attention_cp_layout!=zigzag", "sequences are always sharded in zigzag", _OUR_CP)
CP.refuse(
    "sequence_packing_scheduler",
    "all microbatches are sharded alike; pack in the dataset, as --sft does",
    _OUR_CP,
)
CP.refuse(
    "dataloader_inter_document_masking",
    "Megatron shards that batch as one sequence but rotates it as many; use --reset-attention-mask",
    _OUR_CP,
)
CP.refuse(
    "attention_backend=unfused|local softmax_type!=vanilla attn_logit_softcapping",
    "it needs unfused attention, which sees only one rank's keys",
    _OUR_CP,
)
CP.refuse(
    "context_parallel_algo ulysses_degree_in_cp cp_window_size!=1 use_cp_send_recv_overlap",
    "it would be ignored; use --cp-comm-type, or --transformer-impl local",
    when="context_parallel_size>1 te_layers",
    says="Transformer Engine's context parallelism does not read {}",
)

TP_2D = Topic("2D tensor parallelism and nd-matmul", says="--tp-2d does not support {}")
TP_2D.refuse("use_nd_matmul", "both shard the MLP", "tp_2d")
TP_2D.refuse(
    "enable_overlap_matmul_with_rs",
    "both cut the forward product into steps",
    when="enable_overlap_ag_with_matmul",
    says="--enable-overlap-ag-with-matmul and {} exclude each other",
)
for _fact, _flag in (("uses_2d", "--tp-2d"), ("uses_nd_matmul", "--use-nd-matmul")):
    TP_2D.refuse(
        f"""num_experts num_moe_experts {_EP}>1 fp8 fp4 tp_comm_overlap delay_wgrad_compute {_FSDP}
        {_OTHER_OPTIMIZER}""",
        "it is not implemented for weights that are sharded along both dimensions",
        when=_fact,
        says=_flag + " does not support {}",
    )
TP_2D.refuse(
    f"""sequence_parallel distribute_saved_activations multi_latent_attention mtp_num_layers
    enable_mhc_connections qk_clip test_mode fused_single_qkv_rope softmax_type!=vanilla
    {_DYNAMIC_CP}""",
    "it is not implemented for activations that are sharded along both dimensions",
    when="uses_2d",
)
TP_2D.refuse("use_fused_rmsnorm", "with --tp-y above 1, the norm spans ranks", "uses_2d tp_y>1")

STAGE_2 = Topic("ZeRO stage 2", "zero_stage=2", "--zero-stage 2 does not support {}")
STAGE_2.refuse(
    "zero_stage=2",
    "it needs Megatron-FSDP; use --zero-stage 1",
    says="{} cannot run",
    until=changes.MEGATRON_FSDP,
)
STAGE_2.refuse(
    "zero_stage=2", "Megatron-FSDP imports einops", "lacks=einops", "{} needs `pip install einops`"
)
STAGE_2.refuse(
    """pipeline_model_parallel_size!=1 num_distributed_optimizer_instances!=1 optimizer!=adam
    optimizer_cpu_offload overlap_param_gather_with_optimizer_step init_model_with_meta_device
    dist_train enable_high_availability tp_2d use_nd_matmul""",
    "stage 2 runs on Megatron-FSDP, for which it is not implemented; use --zero-stage 1",
)
STAGE_2.refuse(
    """use_torch_fsdp2 megatron_fsdp_version!=1 expert_data_parallel_sharding_strategy!=optim_grads
    outer_dp_sharding_strategy!=no_shard""",
    "it asks for another kind of sharding",
)
STAGE_2.refuse(
    "ckpt_format!=torch_dist|fsdp_dtensor async_save dist_ckpt_optim_dp_reshardable",
    "stage 2 saves synchronously, in the format fsdp_dtensor",
)
STAGE_2.refuse(
    f"{_EP}>1 {_ETP}>${_TP}",
    "FSDP scales the gradients of experts that have no replica again with each microbatch",
    until=changes.FSDP_EXPERTS,
)
STAGE_2.refuse(
    f"{_TP}>1 {_ETP}>1", "FSDP knows only Transformer Engine's TP", until=changes.FSDP_LOCAL_TP
)
for _size in (_TP, _ETP):
    STAGE_2.refuse("quick_geglu", "under TP, checkpoints would mix up the gates", f"{_size}>1")
STAGE_2.refuse(
    "dp_cp_size=1",
    "with nothing to shard among, FSDP sums microbatches' gradients wrongly; use --zero-stage 1",
    says="--zero-stage 2 needs DP x CP above 1",
    until=changes.FSDP_SINGLE_REPLICA,
)

OFFLOAD = Topic(
    "Optimizer offloading",
    "optimizer_cpu_offload nvidia_adam=False",
    "--optimizer-cpu-offload does not support {}",
)
OFFLOAD.refuse(
    "use_distributed_optimizer=False",
    "it offloads that optimizer's shards",
    when="not zero_stage",
    says="--optimizer-cpu-offload needs {}",
)
OFFLOAD.refuse("optimizer!=adam", "the CPU runs Adam only")
OFFLOAD.refuse(
    """main_params_dtype!=fp32|torch.float32 exp_avg_dtype!=fp32|torch.float32
    exp_avg_sq_dtype!=fp32|torch.float32""",
    "it keeps fp32 state",
)

CHECKPOINTS = Topic("Checkpoints", says="{} needs nvidia-resiliency-ext")
_NO_NVRX, _WHY_NVRX = "lacks=nvidia_resiliency_ext", "Megatron saves through that CUDA package"
CHECKPOINTS.refuse("async_save", _WHY_NVRX, _NO_NVRX, since=changes.NVRX_ASYNC_SAVE_ONLY)
CHECKPOINTS.refuse(
    "async_save",
    _WHY_NVRX,
    when=f"{_NO_NVRX} use_persistent_ckpt_worker not async_strategy=mcore",
    since=changes.NVRX_ASYNC_SAVE,
    until=changes.NVRX_ASYNC_SAVE_ONLY,
)
CHECKPOINTS.refuse(
    "dist_ckpt_optim_dp_reshardable",
    "Megatron lacks the format",
    says="{} cannot run",
    until=changes.OPTIMIZER_FORMATS,
)
CHECKPOINTS.refuse(
    "ckpt_format!=torch_dist dist_ckpt_optim_fully_reshardable",
    "it asks for another format",
    when="dist_ckpt_optim_dp_reshardable",
    says="--dist-ckpt-optim-dp-reshardable does not support {}",
)

DIST_TRAIN = Topic("dist-train", "dist_train", "--dist-train does not support {}")
DIST_TRAIN.refuse(
    "optimization_level<2",
    "the feature is part of that level",
    says="--dist-train needs --optimization-level 2",
)
DIST_TRAIN.refuse(
    """num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    virtual_pipeline_model_parallel_size pipeline_model_parallel_layout
    defer_embedding_wgrad_compute overlap_moe_expert_parallel_comm
    num_microbatches_with_partial_activation_checkpoints""",
    "one plain 1F1B schedule spans all sub-models",
)
DIST_TRAIN.refuse(
    """pipeline_model_parallel_split_rank pipeline_model_parallel_comm_backend use_sharp
    rank_offset local_world_size""",
    "the config file decides each sub-model's ranks and groups",
)
DIST_TRAIN.refuse(
    f"{_DYNAMIC_CP} sequence_packing_scheduler full_validation perform_rl_step",
    "all sub-models must agree on the microbatches in advance",
)
DIST_TRAIN.refuse(
    f"{_FSDP} {_OTHER_OPTIMIZER} dsa_indexer_clip_grad freeze_all_layers",
    "the sub-models clip and step together, through Megatron's usual optimizers",
)
DIST_TRAIN.refuse(
    """ckpt_format!=torch|torch_dist async_save non_persistent_ckpt_type save_retain_interval
    use_checkpoint_args ckpt_convert_format moe_use_upcycling log_progress""",
    "one sub-model would finish, delete or read a checkpoint on its own",
)
_COLOCATED = "--dist-train does not support shares with {}"
DIST_TRAIN.refuse(
    f"""iterations_to_skip multiple_validation_sets {CUDA_GRAPHS} tp_comm_overlap
    create_all_gather_group""",
    "it would pass over the colocated sub-models",
    when="has_colocated",
    says=_COLOCATED,
)
DIST_TRAIN.refuse(
    "eval_micro_batch_size!=$micro_batch_size",
    "under --dataloader-type cyclic, it would pass over the colocated sub-models",
    when="has_colocated dataloader_type=cyclic",
    says=_COLOCATED,
)

AVAILABILITY = Topic(
    "High availability", "enable_high_availability", replicas.FLAG + " does not support {}"
)
AVAILABILITY.refuse(
    "distributed_optimizer_no_replica optimizer_replica_num<2",
    "it takes at least 2 replicas to keep a copy of a dead rank's state",
)
AVAILABILITY.refuse(
    "optimizer_replica_num!=$num_distributed_optimizer_instances",
    "they count the same thing; give one of them",
    when="num_distributed_optimizer_instances>1",
    says="{} differs from --num-distributed-optimizer-instances",
)
AVAILABILITY.refuse(
    "layout",
    "each replica needs an equal share of the DP x CP ranks, and of the expert DP ranks",
    when="not optimizer_replica_num<2",
    test=lambda values: replicas.check_layout(values["layout"], replicas.count(values)),
)
for _sharded in ("use_distributed_optimizer", "zero_stage"):
    AVAILABILITY.refuse(
        f"{_EP}>1 {_ETP}!=${_TP}",
        "Megatron's distributed optimizer cannot replicate the experts' state",
        when=f"num_experts {_sharded}",
        until=changes.EXPERT_OPTIMIZER_INSTANCES,
    )
AVAILABILITY.refuse(
    "two_folders",
    "a restart has the same command line. Give initial weights with --pretrained-checkpoint",
    says=f"{replicas.FLAG} needs --save and --load to name one folder",
)
AVAILABILITY.refuse("save", "the survivors need a file system", "remote_folder")
AVAILABILITY.refuse(
    """finetune ckpt_step override_ckpt_iteration no_load_optim no_load_rng no_save_optim
    no_save_rng use_checkpoint_args""",
    "a restart must restore all of the training state",
)
_UNSAVED = "the survivors could not save its state"
AVAILABILITY.refuse(
    f"""dist_train {_FSDP} {_OTHER_OPTIMIZER} fp8 fp4 {CUDA_GRAPHS} dataloader_save
    perform_rl_step freeze_all_layers moe_use_upcycling""",
    _UNSAVED,
)
AVAILABILITY.refuse("te_rng_tracker", _UNSAVED, "te_layers")
AVAILABILITY.refuse("use_precision_aware_optimizer", _UNSAVED, "not optimizer_cpu_offload")
AVAILABILITY.refuse(
    "optimizer_cpu_offload", f"on Transformer Engine or apex, {_UNSAVED}", "nvidia_adam"
)
AVAILABILITY.refuse(
    "async_save non_persistent_ckpt_type", "a restart could not tell which checkpoint is the newest"
)
AVAILABILITY.refuse("exit_signal_handler inprocess_restart", "both would act on a failure")

OFF = Topic("Flags whose feature is off")
for _switch, _details in {
    "tp_2d": "tp_x!=1 tp_y!=1 " + " ".join(OVERLAPS),
    "use_nd_matmul": "nd1_dim1_size!=1 nd2_dim1_size!=1",
    "dist_train": "dist_train_config",
    "enable_high_availability": "optimizer_replica_num optimizer_replica_num=0",
}.items():
    OFF.refuse(_details, "it would have no effect", f"not {_switch}", "{} needs " + flag(_switch))

#: Every topic above, in order.
TOPICS = tuple(topic for topic in list(globals().values()) if isinstance(topic, Topic))

#: On top of MindSpeed, which has its own rules for its flags, only these and LAYOUT hold.
BESIDE = Topic("Beside MindSpeed", says="mindspeed_ext cannot run beside MindSpeed's {}")
BESIDE.refuse("dist_train layerzero aiqos", "it makes its own groups, or their options")
BESIDE.refuse(
    """moe_tp_extend_ep moe_alltoall_overlap_comm moe_allgather_overlap_comm moe_alltoall_mc2
    moe_fb_overlap balanced_moe_experts enable_expert_placement tp_2d""",
    "it works out expert ranks by itself, and does not follow --expert-parallel-order",
    when="expert_parallel_order",
)
