"""Save and resume with torch's own optimizer, and with today's torch and NumPy."""

import inspect
from typing import Any

import numpy
import torch

from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.optimizer.optimizer.Float16OptimizerWithFloat16Params.sharded_state_dict",
    "megatron.core.optimizer.optimizer.FP32Optimizer.sharded_state_dict",
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer.get_parameter_state_dp_zero",
    reason="Saved before its first step, as while fp16 overflows, Adam lacks what loading needs.",
)
@PATCHES.wrap(
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer.state_dict",
    reason="Loading reads the step from torch's Adam, which has no state before its first step.",
)
def with_adam_state(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    adam = self.optimizer
    if isinstance(adam, (torch.optim.Adam, torch.optim.AdamW)) and not adam.state:
        for group in adam.param_groups:
            for parameter in group["params"]:
                adam.state[parameter] = {
                    "step": torch.tensor(0.0),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
    return original(self, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"
    "._set_main_param_and_optimizer_states",
    reason="Megatron copies into fp32 parameters under autograd, and resets or misses Adam's step.",
    until="0.21",
)
def set_states(
    original: Call,
    self: Any,
    model_param: torch.Tensor,
    tensors: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    group, position = self.model_param_group_index_map[model_param]
    state = self.optimizer.state[self.optimizer.param_groups[group]["params"][position]]
    if "step" in state:  # restored already, with the parameter groups
        tensors = {**tensors, "step": state["step"]}
    with torch.no_grad():
        return original(self, model_param, tensors, *args, **kwargs)


PATCHES.replace(
    "numpy.product",
    reason="Checkpoint validation calls it; NumPy 2 removed it.",
    until="0.13",
    create=True,
)(numpy.prod)


@PATCHES.wrap(
    "megatron.core.dist_checkpointing.strategies.filesystem_async._write_item",
    reason="Newer torch releases demand a `serialization_format`.",
    until="0.13",
    aliases=False,
)
def write_item(original: Call, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint import filesystem

    if "serialization_format" in inspect.signature(original).parameters:
        kwargs["serialization_format"] = filesystem.SerializationFormat.TORCH_SAVE
    return original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer.load_state_dict",
    "megatron.core.optimizer.optimizer.Float16OptimizerWithFloat16Params.load_state_dict",
    "megatron.core.optimizer.optimizer.FP32Optimizer.load_state_dict",
    reason="All parameters get one step counter, which torch's Adam raises once for each.",
)
def separate_steps(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    for state in optimizer.optimizer.state.values() if optimizer.optimizer else ():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
    return result


@PATCHES.wrap(
    "megatron.core.optimizer.optimizer.MegatronOptimizer.__init__",
    reason="Loading calls the function that creates the optimizer's state, and SGD has none.",
)
def with_sgd_state(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.init_state_fn is None and isinstance(self.optimizer, torch.optim.SGD):
        self.init_state_fn = _create_momentum


def _create_momentum(sgd: torch.optim.SGD, config: Any = None) -> None:
    for group in (group for group in sgd.param_groups if group["momentum"]):
        for parameter in group["params"]:
            sgd.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
