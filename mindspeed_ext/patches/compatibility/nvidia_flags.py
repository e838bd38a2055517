"""What becomes of the arguments that assume NVIDIA's hardware or libraries."""

import os
from argparse import Namespace
from typing import Any

from mindspeed_ext import device, settings
from mindspeed_ext.device.packages import usable
from mindspeed_ext.errors import ConfigError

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

#: Arguments that cannot be honoured without a package: (the flag, the package).
_NEED_PACKAGE: dict[str, tuple[str, str]] = {
    "fp8": ("--fp8-format", "transformer_engine"),
    "fp8_param_gather": ("--fp8-param-gather", "transformer_engine"),
    "fp4": ("--fp4-format", "transformer_engine"),
    **{
        name: ("--" + name.replace("_", "-"), package)
        for package, names in {
            "transformer_engine": (
                "tp_comm_overlap",
                "delay_wgrad_compute",
                "cpu_offloading_num_layers",
                "fine_grained_activation_offloading",
                "te_precision_config_file",
                "symmetric_ar_type",
                "use_legacy_models",
                "defer_embedding_wgrad_compute",
                "multi_latent_attention",  # on local layers, its gradients are wrong under TP
                "qk_clip",
                "log_max_attention_logit",
            ),
            "triton": ("batch_invariant_mode", "moe_paged_stash"),
            "deep_ep": ("moe_enable_deepep",),
        }.items()
        for name in names
    },
}

_NEED_CUDA = {
    "enable_cuda_graph": "--enable-cuda-graph",
    "external_cuda_graph": "--external-cuda-graph",
    "cuda_graph_impl": "--cuda-graph-impl",
    "optimizer_cuda_graph": "--optimizer-cuda-graph",
    "nccl_ub": "--use-nccl-ub",
    "use_sharp": "--use-sharp",
    "log_energy": "--log-energy",
    "record_memory_history": "--record-memory-history",
    "gpu_sniff_test_interval": "--gpu-sniff-test-interval",
    "use_persistent_ckpt_worker": "--use-persistent-ckpt-worker",
    "use_torch_fsdp2": "--use-torch-fsdp2",
    "use_custom_fsdp": "--use-custom-fsdp",
    "use_megatron_fsdp": "--use-megatron-fsdp",
}


def _is_set(args: Namespace, name: str) -> bool:
    return getattr(args, name, None) not in (None, False, "none")


def refuse_unavailable(args: Namespace) -> None:
    """Raise one error that names every flag which cannot be honoured here."""
    here, offloads = device.current().name, _is_set(args, "optimizer_cpu_offload")
    refused = [
        f"{flag} needs {package} on CUDA"
        for name, (flag, package) in _NEED_PACKAGE.items()
        if _is_set(args, name) and not usable(package)
    ]
    if not usable("transformer_engine"):
        if args.transformer_impl not in ("local", "transformer_engine"):
            refused.append(f"--transformer-impl {args.transformer_impl} needs transformer_engine")
        if _is_set(args, "use_precision_aware_optimizer") and not offloads:
            refused.append(
                "--use-precision-aware-optimizer needs transformer_engine on CUDA, "
                "or --optimizer-cpu-offload"
            )
        if "moe_act" in (args.recompute_modules or ()):
            refused.append("--recompute-modules moe_act needs transformer_engine on CUDA")
    if here != "cuda":
        refused += [
            f"{flag} needs CUDA" for name, flag in _NEED_CUDA.items() if _is_set(args, name)
        ]
        if _is_set(args, "use_megatron_fsdp"):
            refused.append("--zero-stage 2 takes its place here")
        if args.moe_token_dispatcher_type == "flex":
            refused.append("--moe-token-dispatcher-type flex needs CUDA; use alltoall or allgather")
    if refused:
        raise ConfigError(f"cannot run on this device ({here}): " + "; ".join(refused))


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
