"""Save and resume with torch's own optimizer, and with today's torch and NumPy."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy
import torch

from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer.state_dict",
    reason="Loading reads the step from torch's Adam, which has no state before its first step.",
)
def with_adam_state(original: Callable[..., Any], self: Any) -> Any:
    adam = self.optimizer
    if isinstance(adam, (torch.optim.Adam, torch.optim.AdamW)) and not adam.state:
        for group in adam.param_groups:
            for parameter in group["params"]:
                adam.state[parameter] = {
                    "step": torch.tensor(0.0),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
    return original(self)


@PATCHES.wrap(
    "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"
    "._set_main_param_and_optimizer_states",
    reason="It copies into fp32 parameters under autograd, and resets or misses Adam's step.",
    until="0.21",
)
def set_states(
    original: Callable[..., Any], self: Any, model_param: torch.Tensor, tensors: dict[str, Any]
) -> Any:
    group, position = self.model_param_group_index_map[model_param]
    state = self.optimizer.state[self.optimizer.param_groups[group]["params"][position]]
    if "step" in state:  # restored already, with the parameter groups
        tensors = {**tensors, "step": state["step"]}
    with torch.no_grad():
        return original(self, model_param, tensors)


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
def write_item(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint import filesystem

    if "serialization_format" in inspect.signature(original).parameters:
        kwargs["serialization_format"] = filesystem.SerializationFormat.TORCH_SAVE
    return original(*args, **kwargs)
