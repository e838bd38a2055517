"""Carry an optimizer's unsharded state over to the optimizers and groups of another rank.

A checkpoint has only rank 0's: the step, the loss scale, and each parameter group's settings.
Their number and order vary with the pipeline stage, and with expert parallelism.
"""

from typing import Any

import torch

from mindspeed_ext.device import usable
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.log import say_once

State = dict[Any, Any]
_IDENTITY = ("wd_mult", "lr_mult", "is_decoupled_lr")


def parts(state: Any) -> list[State]:
    """The state of each optimizer in a chain; none if they are not all of the usual form."""
    if isinstance(state, list):  # as the `torch` format keeps a chain's
        state = dict(enumerate(state))
    if not isinstance(state, dict):
        return []
    found = list(state.values()) if all(isinstance(key, int) for key in state) else [state]
    states = [inner(part) if isinstance(part, dict) else None for part in found]
    usual = all(isinstance(x, dict) and isinstance(x.get("param_groups"), list) for x in states)
    return found if usual else []


def inner(part: State) -> Any:
    """The state of the torch optimizer that Megatron's wraps."""
    return part.get("optimizer", part)


def carry_over(saved: Any, own: State) -> None:
    """Put the values of `saved` into `own`, which keeps its structure."""
    sources, targets = parts(saved), parts(own)
    if not sources:
        raise ConfigError("the checkpoint holds no optimizer state in this optimizer's format")
    for position, target in enumerate(targets):
        candidates = [sources[position]] if len(sources) == len(targets) else sources
        groups = [group for part in candidates for group in inner(part)["param_groups"]]
        for group in inner(target)["param_groups"]:
            group.update(_settings_for(group, groups))
        _carry_step(inner(candidates[0]), inner(target))
        if candidates[0].get("grad_scaler"):
            target["grad_scaler"] = candidates[0]["grad_scaler"]
        elif target.get("grad_scaler"):
            say_once("The checkpoint has no dynamic loss scale; it starts at its initial value.")


def _settings_for(group: State, saved: list[State]) -> State:
    """Switches say which kernel runs or what the group is, and so stay as they are."""
    alike = [other for other in saved if all(other.get(k) == group.get(k) for k in _IDENTITY)]
    best = max(alike, key=lambda other: sum(other[k] == group.get(k) for k in other), default={})
    return {
        key: value
        for key, value in best.items()
        if key not in ("params", "step") and not isinstance(value, (bool, type(None)))
    }


def _carry_step(saved: State, own: State) -> None:
    """Torch's Adam counts steps for each parameter, and NVIDIA's for each group."""
    common = saved.get("state", {}).get("common_step")
    in_groups = [group["step"] for group in saved["param_groups"] if group.get("step")]
    step = int(max(in_groups, default=0) if common is None else common)
    by_group = usable("transformer_engine") or usable("apex")
    adam = [group for group in own["param_groups"] if "betas" in group]
    for group in own["param_groups"]:
        if "step" in group or (by_group and "betas" in group):
            group["step"] = step
    if "state" in own and (common is not None or (adam and not by_group)):
        own["state"]["common_step"] = torch.tensor(float(step))
