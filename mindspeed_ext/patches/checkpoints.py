"""Save and resume with torch's own optimizer, and with today's torch and NumPy."""

from collections.abc import Callable
from typing import Any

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
