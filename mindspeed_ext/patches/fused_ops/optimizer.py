"""The step of torch's Adam and AdamW through `ops.adamw`, when Megatron takes it.

Torch still creates and owns the state, so `state_dict` and checkpoints do not change. Only its
place in memory does: it follows the gradients' buffer, so that neighbours are updated together.
"""

from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from mindspeed_ext import ops
from mindspeed_ext.ops import flat
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import holding

PATCHES = PatchSet()
_in_megatron_step = ContextVar("in_megatron_step", default=False)
_VARIANTS = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "has_complex")


@PATCHES.wrap(
    "megatron.core.optimizer.optimizer.FP32Optimizer.step_with_ready_grads",
    "megatron.core.optimizer.optimizer.MixedPrecisionOptimizer.step_with_ready_grads",
    reason="Marks Megatron's step, so that the program's other optimizers are left alone.",
)
def step(original: Call, *args: Any, **kwargs: Any) -> Any:
    with holding(_in_megatron_step, True):
        return original(*args, **kwargs)


@PATCHES.wrap(
    "torch.optim.adam.adam",
    reason="Without Transformer Engine or apex, Megatron falls back to torch's unfused Adam.",
)
def adam(original: Call, *args: Any, **kwargs: Any) -> None:
    given = bind(original, args, kwargs).arguments
    if not (
        _in_megatron_step.get()
        and (given.get("decoupled_weight_decay") or given["weight_decay"] == 0)
        and not any(given[name] for name in _VARIANTS)
        and all(type(param) in (Tensor, Parameter) for param in given["params"])
    ):
        return original(*args, **kwargs)
    tensors = [given[n] for n in ("params", "grads", "exp_avgs", "exp_avg_sqs", "state_steps")]
    params, grads, exp_avgs, exp_avg_sqs, _ = tensors
    flat.lay_out_like(grads, (params, exp_avgs, exp_avg_sqs))
    rates: Any = {n: float(given[n]) for n in ("lr", "beta1", "beta2", "eps", "weight_decay")}
    return ops.adamw(*tensors, **rates)
