"""`--zero-stage 2`: Megatron-FSDP with whole weights, off CUDA and with torch's Adam."""

import weakref
from argparse import Namespace
from typing import Any

import torch

from mindspeed_ext import device, settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, site
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patches.sharded_optimizer import gathering
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.rules import book

#: For stage 2.
PATCHES = PatchSet()
#: For stages 1 and 2.
GUARD = PatchSet()
_FSDP = "megatron.core.distributed.fsdp"
_ADAPTER = f"{_FSDP}.mcore_fsdp_adapter.FullyShardedDataParallel"
_ADAPTER_V1 = f"{_FSDP}.mcore_adapter_v1.FullyShardedDataParallelV1"
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"
#: As arguments, and as fields of `DistributedDataParallelConfig`.
STAGE_2 = {
    "use_distributed_optimizer": True,
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads",
    "overlap_grad_reduce": True,
    "gradient_reduce_div_fusion": False,  # a reduction that only NCCL has
    "average_in_collective": False,  # the same mean; FSDP fails at it without experts
}
_models: weakref.WeakSet[Any] = weakref.WeakSet()


def is_on() -> bool:
    return bool(settings.get().zero_stage == 2)


def is_in_use() -> bool:
    """A model goes on training and saving as it was built, whatever `repatch` sets later."""
    return is_on() or bool(_models)


def choose_fsdp(args: Namespace) -> None:
    """Set the arguments under which Megatron's training loop builds and saves FSDP."""
    vars(args).update(STAGE_2, ckpt_format="fsdp_dtensor", gradient_accumulation_fusion=False)
    wants_fp32 = args.bf16 or args.accumulate_allreduce_grads_in_fp32
    in_fp32 = wants_fp32 and not args.grad_reduce_in_bf16
    if in_fp32 and getattr(args, "megatron_fsdp_main_grads_dtype", None) == "auto":
        args.megatron_fsdp_main_grads_dtype = "fp32"  # as DDP accumulates them


@GUARD.wrap(
    "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel.__init__",
    reason="A program that wraps its own model must not leave `--zero-stage` without effect.",
)
def refuse_unsharded(original: Call, *args: Any, **kwargs: Any) -> None:
    if is_on():
        raise ConfigError(
            "--zero-stage 2 needs the model in Megatron's FullyShardedDataParallel, "
            "not in DistributedDataParallel"
        )
    if not bind(original, args, kwargs).arguments["ddp_config"].use_distributed_optimizer:
        raise ConfigError("--zero-stage 1 needs use_distributed_optimizer=True in the DDP config")
    original(*args, **kwargs)


@PATCHES.wrap(
    f"{_ADAPTER}.__init__",
    moved={changes.FSDP_ADAPTER_V1: f"{_ADAPTER_V1}.__init__"},
    reason="Sets FSDP up for stage 2, on this device.",
)
def shard_gradients(original: Call, *args: Any, **kwargs: Any) -> None:
    from megatron.core.transformer import TransformerLayer

    call = bind(original, args, kwargs)
    given = call.arguments
    config, ddp_config, module = given["config"], given["ddp_config"], given["module"]
    _configure(ddp_config)
    site.check(vars(config) | vars(ddp_config) | {"zero_stage": 2}, state.layout(), [book.STAGE_2])
    for holder in (config, *module.modules()):
        if getattr(holder, "gradient_accumulation_fusion", False):
            holder.gradient_accumulation_fusion = False  # under FSDP it needs Transformer Engine
    given["fsdp_unit_modules"] = given["fsdp_unit_modules"] or [TransformerLayer]
    original(*call.args, **call.kwargs)
    _models.add(given["self"])
    if ddp_config.suggested_communication_unit_size is None:
        # Whole gradients wait in this queue, which by default has room for many layers'. Now one
        # layer's are reduced while the next one's are computed.
        given["self"].module.suggested_RS_queue_capacity = 0


@PATCHES.wrap(
    f"{_ADAPTER}.sync_rng_states_across_tp_group",
    moved={changes.FSDP_ADAPTER_V1: f"{_ADAPTER_V1}.sync_rng_states_across_tp_group"},
    reason="FSDP gives all TP ranks one RNG state, and so the same dropout masks.",
)
def keep_rng_states(original: Call, self: Any) -> None:
    """Dropout stays that of DDP."""


def _configure(ddp_config: Any) -> None:
    vars(ddp_config).update(STAGE_2)
    if ddp_config.grad_reduce_in_fp32 and hasattr(ddp_config, "megatron_fsdp_main_grads_dtype"):
        ddp_config.megatron_fsdp_main_grads_dtype = (
            ddp_config.megatron_fsdp_main_grads_dtype or torch.float32
        )


@PATCHES.wrap(
    "torch.distributed.device_mesh.DeviceMesh.from_group",
    reason='FSDP makes its meshes for "cuda".',
)
def mesh_on_this_device(original: Call, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device_type") == "cuda":
        kwargs["device_type"] = device.current().name
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{_FSDP}.src.megatron_fsdp.param_and_grad_buffer.ParamAndGradBuffer.update_main_grads",
    reason="Torch's Adam must count a step for an empty shard too, or ranks save unlike states.",
    when=is_in_use,
)
def keep_empty_gradients(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for name, param in self.optimizer_named_parameters:
        if param.grad is None and name in self.dist_main_grad:
            param.grad = self.dist_main_grad[name]


@PATCHES.wrap(
    f"{_DISTRIBUTED}._collect_main_grad_data_for_unscaling",
    reason="fp16's overflow check takes plain tensors.",
    when=is_in_use,
)
def local_gradients(original: Call, self: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    return gathering.local(original(self, *args, **kwargs))


@PATCHES.wrap(
    "torch.optim.adam.adam",
    reason="The update is elementwise, so it runs on the local shards, and can be fused.",
    order=1,
    when=is_in_use,
)
def adam_on_shards(original: Call, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    for name in ("params", "grads", "exp_avgs", "exp_avg_sqs"):
        call.arguments[name] = gathering.local(call.arguments[name])
    original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "megatron.core.optimizer._get_megatron_optimizer_based_on_param_groups",
    reason="Refuses the optimizers that stage 2 cannot serve, where no arguments name them.",
)
def check_optimizer_config(original: Call, *args: Any, **kwargs: Any) -> Any:
    config = bind(original, args, kwargs).arguments["config"]
    site.check(vars(config) | {"zero_stage": 2}, topics=[book.STAGE_2])
    if not config.use_distributed_optimizer:
        raise ConfigError("--zero-stage 2 needs use_distributed_optimizer=True in OptimizerConfig")
    return original(*args, **kwargs)
