"""Megatron keeps one model's state in globals. Sub-models that share a rank take turns in them."""

import sys
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.process_groups import state as groups
from mindspeed_ext.utils import rng

#: By colocated model, those of Megatron's arguments that differ among this rank's sub-models.
arguments: dict[str, dict[str, Any]] = {}

Slot = tuple[Any, str]


class GlobalsSwapper:
    def __init__(self, made: dict[str, tuple[dict[str, Any], Any]]) -> None:
        """`made`: by colocated model, the globals of `parallel_state` and its groups' Setup."""
        self._waiting = {name: _first_values(name, *state) for name, state in made.items()}
        self._slots = next((slots for slots, _ in self._waiting.values()), [])
        self._rng_states: dict[str, dict[str, Any]] = {}

    def __call__(self, leaving: str, entering: str) -> None:
        self._waiting[leaving] = self._slots, [getattr(*slot, None) for slot in self._slots]
        for (owner, name), value in zip(self._slots, self._waiting.pop(entering)[1], strict=True):
            setattr(owner, name, value)
        # Ranks that are replicas in one sub-model may have to draw alike in another.
        self._rng_states[leaving] = rng.get_states()
        if entering in self._rng_states:
            rng.set_states(self._rng_states.pop(entering))


def _first_values(name: str, megatron: dict[str, Any], setup: Any) -> tuple[list[Slot], list[Any]]:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    values = [(parallel_state, key, value) for key, value in megatron.items() if _is_state(key)]
    values += [(settings.get(), key, value) for key, value in arguments.get(name, {}).items()]
    values.append((groups, "current", setup))
    values += [
        (tensor_parallel.random, "_CUDA_RNG_STATE_TRACKER", None),
        (tensor_parallel.random, "_CUDA_RNG_STATE_TRACKER_INITIALIZED", False),
        (moe_utils.MoEAuxLossAutoScaler, "main_loss_backward_scale", None),
    ]
    if release.has(changes.MOE_LOGGING):
        from megatron.core.transformer.moe import moe_logging

        values.append((moe_logging, "_MOE_METRICS_TRACKER", None))
    else:
        holder = moe_utils if release.has(changes.MOE_TRACKER_IN_UTILS) else parallel_state
        values.append((holder, "_MOE_LAYER_WISE_LOGGING_TRACKER", {}))
    training = sys.modules.get("megatron.training.global_vars")
    if training and release.has(changes.RUN_CONFIG):
        values.append((training, "_GLOBAL_RUN_CONFIG", training._GLOBAL_RUN_CONFIG))
    return [(owner, key) for owner, key, _ in values], [value for *_, value in values]


def _is_state(name: str) -> bool:
    return name.startswith("_") and name.isupper()
