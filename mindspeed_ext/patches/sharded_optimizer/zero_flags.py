"""What `--zero-stage` means in Megatron's arguments."""

from argparse import Namespace

#: As arguments, and as fields of `DistributedDataParallelConfig`.
STAGE_2 = {
    "use_distributed_optimizer": True,
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads",
    "overlap_grad_reduce": True,
    "gradient_reduce_div_fusion": False,  # a reduction that only NCCL has
    "average_in_collective": False,  # the same mean; FSDP fails at it without experts
}


def choose_fsdp(args: Namespace) -> None:
    """Set the arguments under which Megatron's training loop builds and saves FSDP."""
    vars(args).update(STAGE_2, ckpt_format="fsdp_dtensor", gradient_accumulation_fusion=False)
    in_fp32 = (
        args.bf16 or args.accumulate_allreduce_grads_in_fp32
    ) and not args.grad_reduce_in_bf16
    if in_fp32 and getattr(args, "megatron_fsdp_main_grads_dtype", None) == "auto":
        args.megatron_fsdp_main_grads_dtype = "fp32"  # as DDP accumulates them
