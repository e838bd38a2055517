"""What `--zero-stage` means in Megatron's arguments, and what it cannot be combined with."""

import importlib.util
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release

#: As arguments, and as fields of `DistributedDataParallelConfig`.
STAGE_2 = {
    "use_distributed_optimizer": True,
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads",
    "overlap_grad_reduce": True,
    "gradient_reduce_div_fusion": False,  # a reduction that only NCCL has
    "average_in_collective": False,  # the same mean; FSDP fails at it without experts
}

#: Arguments that stage 2 serves only at these values.
_ONLY = {
    "pipeline_model_parallel_size": 1,
    "num_distributed_optimizer_instances": 1,
    "optimizer": "adam",
    "megatron_fsdp_version": 1,
    "expert_data_parallel_sharding_strategy": "optim_grads",
    "outer_dp_sharding_strategy": "no_shard",
    **dict.fromkeys(
        (
            "optimizer_cpu_offload",
            "overlap_param_gather_with_optimizer_step",
            "use_torch_fsdp2",
            "init_model_with_meta_device",
            "async_save",
            "dist_train",
            "enable_high_availability",
            "tp_2d",
            "use_nd_matmul",
        ),
        False,
    ),
}


def check_stage_2(values: Mapping[str, Any]) -> None:
    """`values` holds arguments, or the fields of Megatron's configs, which have the same names."""
    if not release.has(changes.MEGATRON_FSDP):
        raise ConfigError(
            f"--zero-stage 2 needs megatron-core 0.16 or later, for Megatron-FSDP; this is "
            f"{release.version()}. --zero-stage 1 works here."
        )
    if importlib.util.find_spec("einops") is None:
        raise ConfigError("--zero-stage 2 needs einops, as Megatron-FSDP does: pip install einops")
    refused = [
        f"--{name.replace('_', '-')}" + ("" if only is False else f" {values[name]}")
        for name, only in _ONLY.items()
        if values.get(name) not in (None, only)
    ]
    tp, etp, ep = (
        values.get(f"{kind}_parallel_size") or 1
        for kind in ("tensor_model", "expert_tensor", "expert_model")
    )
    has_tp = max(tp, etp) > 1
    if (ep > 1 or etp > tp) and not release.has(changes.FSDP_EXPERTS):
        refused.append("EP, or expert TP above TP, before megatron-core 0.21")
    if has_tp and not release.has(changes.FSDP_LOCAL_TP):
        refused.append("TP before megatron-core 0.19")
    if has_tp and values.get("quick_geglu"):
        refused.append("--quick-geglu under TP")  # checkpoints would mix the gates with the rest
    if refused:
        raise ConfigError(f"--zero-stage 2 cannot be combined with {', '.join(refused)}")


def check_replicas(count: int) -> None:
    """With nothing to shard among, the older FSDP sums microbatches' gradients wrongly."""
    if count == 1 and not release.has(changes.FSDP_SINGLE_REPLICA):
        raise ConfigError(
            "--zero-stage 2 needs DP x CP above 1 before megatron-core 0.19; use --zero-stage 1"
        )


def choose_fsdp(args: Namespace) -> None:
    """Set the arguments under which Megatron's training loop builds and saves FSDP."""
    if args.ckpt_format not in ("torch_dist", "fsdp_dtensor"):  # the default, and FSDP's own
        raise ConfigError(
            f"--zero-stage 2 writes --ckpt-format fsdp_dtensor, not {args.ckpt_format}"
        )
    vars(args).update(STAGE_2, ckpt_format="fsdp_dtensor", gradient_accumulation_fusion=False)
    in_fp32 = (
        args.bf16 or args.accumulate_allreduce_grads_in_fp32
    ) and not args.grad_reduce_in_bf16
    if in_fp32 and getattr(args, "megatron_fsdp_main_grads_dtype", None) == "auto":
        args.megatron_fsdp_main_grads_dtype = "fp32"  # as DDP accumulates them
