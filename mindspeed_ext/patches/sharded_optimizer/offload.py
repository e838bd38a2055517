"""`--optimizer-cpu-offload` without Transformer Engine or apex."""

import functools
from typing import Any

from mindspeed_ext.device import usable
from mindspeed_ext.patching import Call, PatchSet
from mindspeed_ext.sharded_optimizer.cpu_adam import CpuAdamW

PATCHES = PatchSet()
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"


@functools.cache
def is_ours() -> bool:
    """With a fused Adam from NVIDIA's libraries, Megatron's own offloading serves."""
    return not (usable("transformer_engine") or usable("apex"))


if is_ours():  # `when` cannot switch a class
    PATCHES.replace(
        "megatron.core.optimizer.cpu_offloading.hybrid_optimizer.HybridDeviceOptimizer",
        reason="Offloading needs a fused Adam on the device, and finds the device by `is_cuda`.",
        when=None,
    )(CpuAdamW)


@PATCHES.wrap(
    "megatron.core.optimizer.optimizer_config.OptimizerConfig.__init__",
    reason="Offloading needs the precision-aware code path, and by default would move nothing.",
)
def complete_config(original: Call, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("optimizer_cpu_offload"):
        kwargs["use_precision_aware_optimizer"] = True
        kwargs.setdefault("optimizer_offload_fraction", 1.0)  # as on the command line
    original(*args, **kwargs)


@PATCHES.wrap(
    f"{_DISTRIBUTED}._copy_model_grads_to_main_grads",
    reason="Under offloading, half-precision gradients would be unscaled and clipped as they are.",
)
def widen_gradients(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if isinstance(self.optimizer, CpuAdamW):
        for param in self.get_parameters():
            param.decoupled_grad = param.decoupled_grad.float()


@PATCHES.wrap(
    f"{_DISTRIBUTED}._copy_model_params_to_main_params",
    reason="Offloaded weights would keep their old values when the model's are replaced.",
    until="0.16",
)
def reload_offloaded(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(self.optimizer, CpuAdamW):
        return self.optimizer.update_fp32_param_by_new_param()
    return original(self, *args, **kwargs)
