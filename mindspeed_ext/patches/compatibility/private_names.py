"""The private names of Megatron and torch that our wrappers use, checked like patches' targets.

A wrapper would otherwise fail in the middle of a job, or set a global that nothing reads.
"""

from functools import partial

from mindspeed_ext.patches import changes
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()
_require = partial(PATCHES.require, reason="Not changed: our wrappers use this private name.")
_CORE, _STATE = "megatron.core", "megatron.core.parallel_state"
_FSDP = f"{_CORE}.distributed.fsdp.src.megatron_fsdp.megatron_fsdp.MegatronFSDP"
_MTP = f"{_CORE}.transformer.multi_token_prediction.MultiTokenPredictionLayer"
_MOE, _OPTIMIZER = f"{_CORE}.transformer.moe", f"{_CORE}.optimizer"

_require(
    f"{_CORE}.datasets.gpt_dataset.GPTDataset._pad_token_id",
    f"{_CORE}.distributed.DistributedDataParallel._make_forward_pre_hook",
    f"{_CORE}.models.common.embeddings.rope_utils._apply_rotary_pos_emb_bshd",
    f"{_CORE}.tensor_parallel.random._CUDA_RNG_STATE_TRACKER",
    f"{_CORE}.tensor_parallel.random._CUDA_RNG_STATE_TRACKER_INITIALIZED",
    f"{_CORE}.timers.Timer._barrier_group",
    f"{_MOE}.moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale",
    f"{_OPTIMIZER}.DistributedOptimizer._copy_main_params_to_model_params",
    f"{_OPTIMIZER}.DistributedOptimizer._get_model_param_range_map",
    f"{_OPTIMIZER}.Float16OptimizerWithFloat16Params._copy_main_params_to_model_params",
    f"{_STATE}._POSITION_EMBEDDING_GLOBAL_RANKS",
    "megatron.training.global_vars._GLOBAL_TOKENIZER",
    "megatron.training.initialize._set_random_seed",
    "torch._foreach_mul_",
    "torch._foreach_norm",
    "torch.Tensor._backward_hooks",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.distributed_c10d._get_default_store",
    "torch.distributed.distributed_c10d._world",
    "torch.distributed.tensor.DTensor._local_tensor",
    "torch.nn.Module._register_load_state_dict_pre_hook",
    "torch.nn.Module._backward_hooks",
    "torch.nn.Module._backward_pre_hooks",
    "torch.nn.Module._forward_hooks",
    "torch.nn.Module._forward_pre_hooks",
    "torch.nn.Module._modules",
    "torch.nn.Module._non_persistent_buffers_set",
    "torch.nn.Module._parameters",
)
_require(
    f"{_STATE}._MOE_LAYER_WISE_LOGGING_TRACKER",
    moved={
        changes.MOE_TRACKER_IN_UTILS: f"{_MOE}.moe_utils._MOE_LAYER_WISE_LOGGING_TRACKER",
        changes.MOE_LOGGING: f"{_MOE}.moe_logging._MOE_METRICS_TRACKER",
    },
)
_require(f"{_STATE}._EXPERT_MODEL_PARALLEL_RANKS", since=changes.EXPERT_RANKS)
_require(
    f"{_FSDP}._replace_param_with_distributed_if_needed",
    f"{_FSDP}._replace_param_with_raw_if_needed",
    since=changes.MEGATRON_FSDP,
)
_require(f"{_MTP}._proj_and_transformer_layer", since=changes.ROUTER_PADDING_MASK, until="0.19")
_require("megatron.training.global_vars._GLOBAL_RUN_CONFIG", since=changes.RUN_CONFIG)
