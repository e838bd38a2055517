"""Do without the CUDA kernels that Megatron compiles at start-up or takes from apex."""

from types import SimpleNamespace
from typing import Any

import torch

from mindspeed_ext import ops
from mindspeed_ext.device import usable
from mindspeed_ext.patches import changes
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()


def _skip(*args: Any, **kwargs: Any) -> None:
    """There is nothing to compile or warm up."""


def _refill(released: torch.Tensor, recomputed: torch.Tensor) -> None:
    """Through the storage, so that saved views see the values and autograd sees no write."""
    source = recomputed.untyped_storage()
    released.untyped_storage().resize_(source.size()).copy_(source)


if not usable("triton"):
    _NO_JIT = "`torch.compile` needs triton, or on the CPU a compiler and minutes."
    PATCHES.replace("megatron.core.jit.jit_fuser", reason=_NO_JIT, aliases=False)(lambda fn: fn)
    PATCHES.replace("megatron.training.initialize.set_jit_fusion_options", reason=_NO_JIT)(_skip)
    PATCHES.replace(
        "megatron.training.kernel_warmup.warmup_training_kernels", reason=_NO_JIT, since="0.20"
    )(_skip)
    _CHECKPOINTING = "megatron.core.activation_policy.recompute.checkpointing"
    PATCHES.replace(
        "megatron.core.tensor_parallel.random._get_share_storage",
        moved={changes.ACTIVATION_POLICY: f"{_CHECKPOINTING}._get_share_storage"},
        reason="Recomputing a norm or an activation would first build a C++ extension.",
        since="0.17",
    )(lambda: _refill)


def add_weight_gradient(inputs: torch.Tensor, grads: torch.Tensor, total: torch.Tensor) -> None:
    """total += grads^T inputs, over all leading dimensions."""
    ops.add_weight_gradient(total, grads.flatten(0, -2), inputs.flatten(0, -2))


if not usable("fused_weight_gradient_mlp_cuda"):
    _LAYERS = "megatron.core.tensor_parallel.layers"
    _NO_APEX = "Gradient-accumulation fusion without apex."
    PATCHES.replace(f"{_LAYERS}._grad_accum_fusion_available", reason=_NO_APEX)(True)
    PATCHES.replace(f"{_LAYERS}.fused_weight_gradient_mlp_cuda", reason=_NO_APEX, create=True)(
        SimpleNamespace(
            wgrad_gemm_accum_fp32=add_weight_gradient, wgrad_gemm_accum_fp16=add_weight_gradient
        )
    )
