"""What differs between Megatron's releases: each name is the first release with the change.

Ask `release.has(changes.NAME)`, or bound a patch with `since=` or `until=`. A bound that only one
patch needs, such as the release that fixed its fault, stays with that patch.
"""

# Training loop and schedules
LOCAL_TOKEN_COUNTS = "0.13"  # a CP rank reports its own tokens, not those of its whole replica
P2P_COMMUNICATOR = "0.14"  # pipeline sends and receives are methods of a class
FORWARD_STEP_ARGUMENTS = "0.14"  # `forward_step` is told its CP size and whether it is last
TRAINING_SAMPLERS = "0.16"  # the samplers have left `megatron.legacy`
CORE_TOKENIZERS = "0.17"  # the vocabulary is padded in `megatron.core`
TRAINING_UTILS_PACKAGE = "0.18"  # `megatron.training.utils` is a package
CONFIG_IN_ARGUMENT_UTILS = "0.18"  # `core_transformer_config_from_args` has moved there
MODEL_CONFIGS = "0.19"  # `pretrain` builds the model from a config, with no provider function
RUN_CONFIG = "0.21"  # the loop and its checkpoints read a run config, not the arguments

# Layers
MOE_TRACKER_IN_UTILS = "0.13"  # the tracker of the routers' losses has left `parallel_state`
LOCAL_SLIDING_WINDOW = "0.14"  # attention without Transformer Engine takes a window
SHARED_EXPERT_GATE = "0.16"  # the config, not the layer spec, turns the gate on
GLOBAL_AUX_LOSS = "0.16"  # the router can balance over the global batch
ROUTER_PADDING_MASK = "0.16"  # the router can leave padding out of its losses
ZERO_CENTERED_GAMMA = "0.16"  # the new name of the argument `apply_layernorm_1p`
EXPERT_RANKS = "0.16"  # `parallel_state` keeps the ranks of the EP group
MOE_LOGGING = "0.18"  # the tracker of the routers' losses is an object, in `moe_logging`
HYBRID_STACK = "0.18"  # the new name of `MambaStack`
CORE_OPS = "0.21"  # norms and cross entropy have moved to `megatron.core.ops`
ACTIVATION_POLICY = "0.21"  # recomputation has moved to `megatron.core.activation_policy`
OVERLAPPED_GLU_VARIANTS = "0.21"  # overlapped shared experts honour clamps and offsets

# Packed sequences
PACKED_BATCHES = "0.16"  # Megatron's script builds `PackedSeqParams`
PACKED_ROPE_OFFSETS = "0.16"  # RoPE takes a frequency for each token of a pack
PACKED_MIDDLE_STAGES = "0.17"  # the script gives every pipeline stage its `PackedSeqParams`
UNIFIED_CP_BATCH = "0.18"  # `get_batch_on_this_cp_rank` also cuts packed batches

# Multi-token prediction
MTP_LOSS_IN_MODEL = "0.14"  # the loss has moved from the block to `GPTModel._postprocess`
PACKED_MTP = "0.16"  # `roll_tensor` and the layers take `PackedSeqParams`
PROCESS_MTP_LOSS = "0.17"  # the loss is a function, and weighs per-token losses by its mask
MTP_MODEL_LAYER = "0.17"  # the new name of the attribute `transformer_layer`
MTP_PADDING_MASK = "0.18"  # the layers are given the padding mask
MTP_DERIVES_LABELS = "0.19"  # without labels, the loss takes them from the input
MTP_GLOBAL_COUNTS = "0.21"  # the loss counts tokens over all CP ranks

# Optimizers
EXPERT_OPTIMIZER_INSTANCES = "0.13"  # expert groups, too, are split into optimizer instances
INSTANCE_GRAD_STATS = "0.13"  # the norm and the zeros are counted within one instance
MEGATRON_FSDP = "0.16"  # Megatron-FSDP, on which ZeRO stage 2 runs
SINGLE_PARAM_SYNC = "0.18"  # chained optimizers gather a chunk's parameters once
FSDP_LOCAL_TP = "0.19"  # FSDP knows the TP split of layers other than Transformer Engine's
FSDP_SINGLE_REPLICA = "0.19"  # FSDP sums microbatches rightly with nothing to shard among
FSDP_EXPERTS = "0.21"  # FSDP scales the gradients of experts without a replica only once
FSDP_ADAPTER_V1 = "0.21"  # the adapter's new module and name

# Checkpoints
OPEN_FILE = "0.13"  # the tracker is written through `open_file`
OPTIMIZER_FORMATS = "0.14"  # a choice of `dp_reshardable`, the default, or `fully_reshardable`
NVRX_ASYNC_SAVE = "0.17"  # asynchronous saving can go through nvidia-resiliency-ext
MAYBE_MSC = "0.19"  # files are reached through the object `maybe_msc`
NVRX_ASYNC_SAVE_ONLY = "0.21"  # Megatron's own asynchronous saving is gone
REPLICA_RNG_STATE = "0.21"  # `torch_dist` keeps the RNG state of every replica
