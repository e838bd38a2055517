"""What becomes of the arguments that assume NVIDIA's hardware or libraries."""

import os
from argparse import Namespace
from typing import Any

from mindspeed_ext import device, settings
from mindspeed_ext.device import usable

#: Arguments that only pick a kernel: (what the kernel needs, the value that does without it).
#: The results are the same, and the fused operators take the kernels' place.
_KERNEL_CHOICES: dict[str, tuple[str, Any]] = {
    "transformer_impl": ("transformer_engine", "local"),
    "apply_rope_fusion": ("transformer_engine", False),
    "cross_entropy_fusion_impl": ("transformer_engine", "native"),
    "moe_grouped_gemm": ("transformer_engine", False),
    "moe_use_legacy_grouped_gemm": ("grouped_gemm", False),
    "moe_permute_fusion": ("transformer_engine", False),
    "moe_router_fusion": ("transformer_engine", False),
    "fused_residual_rmsnorm": ("transformer_engine", False),
    "use_te_activation_func": ("transformer_engine", False),
    "use_transformer_engine_op_fuser": ("transformer_engine", False),
    "te_rng_tracker": ("transformer_engine", False),
    "masked_softmax_fusion": ("scaled_masked_softmax_cuda", False),
    "no_persist_layer_norm": ("apex", True),
}


def choose_kernels(args: Namespace) -> dict[str, Any]:
    """Turn away from kernels that are not here. Returns the arguments that changed."""
    changes = {
        name: value
        for name, (package, value) in _KERNEL_CHOICES.items()
        if getattr(args, name, value) != value and not usable(package)
    }
    if device.current().name != "cuda":
        changes.update(_profiler_changes(args))
        # It does nothing here, but Megatron asserts that it is 1, or under FSDP that it is not.
        stage = vars(args).get("zero_stage", getattr(settings.get(), "zero_stage", 0))
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if stage == 2 else "1"
    vars(args).update(changes)
    return changes


def _profiler_changes(args: Namespace) -> dict[str, Any]:
    """`--profile` alone means Nsight. PyTorch's profiler writes beside the TensorBoard folder."""
    if not args.profile:
        return {}
    folder = args.tensorboard_dir or os.path.join("profile", "tensorboard")
    return {"use_pytorch_profiler": True, "tensorboard_dir": folder}
