"""Fewer waits for the device in Megatron's training step. Each one empties the device's queue."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_ext import device
from mindspeed_ext.ops.transfer import upload
from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_MACHINE = "megatron.core.rerun_state_machine.RerunStateMachine"
_CHECKS = "The checks for NaN and Inf wait for the device twice a microbatch, and twice a bucket."


class _Checks:
    """Validations that wait until their values can be fetched together."""

    def __init__(self) -> None:
        #: Whether a forward-backward pass is under way, whose end will run them.
        self.deferring = False
        self.pending: list[tuple[Callable[..., None], Any]] = []

    def run(self) -> None:
        pending, self.pending = self.pending, []
        if pending:
            results = [call.arguments["result"].float().reshape(()) for _, call in pending]
            for (validate, call), result in zip(pending, torch.stack(results).cpu(), strict=True):
                call.arguments["result"] = result
                validate(*call.args, **call.kwargs)


_checks = _Checks()


@PATCHES.wrap(f"{_MACHINE}.should_run_forward_backward", reason=_CHECKS)
def check_after_pass(original: Call, *args: Any, **kwargs: Any) -> bool:
    _checks.deferring = False
    _checks.run()
    _checks.deferring = original(*args, **kwargs)
    return _checks.deferring


@PATCHES.wrap(f"{_MACHINE}.validate_result", reason=_CHECKS)
def defer_check(original: Call, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    result = call.arguments["result"]
    if not (_checks.deferring and isinstance(result, Tensor) and result.numel() == 1):
        return original(*args, **kwargs)
    if result.requires_grad:  # The schedule scales the loss in place.
        call.arguments["result"] = result.detach().clone()
    _checks.pending.append((original, call))


@PATCHES.wrap(
    "megatron.core.distributed.param_and_grad_buffer._ParamAndGradBucketGroup.check_grads",
    reason="The deferred checks must run before a bad gradient can reach another rank.",
)
def check_before_reduction(original: Call, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _checks.run()


def _model_parallel_max(value: float, given: dict[str, Any]) -> float:
    from megatron.core import parallel_state

    group = given.get("group") or parallel_state.get_model_parallel_group()
    if group.size() == 1:
        return value
    everyone = upload([value], device.current().name, torch.float32)
    dist.all_reduce(everyone, dist.ReduceOp.MAX, group)
    return everyone.item()


def _all_succeeded(original: Call, *args: Any, **kwargs: Any) -> bool:
    given = bind(original, args, kwargs).arguments
    return not _model_parallel_max(float(given["input"] is not True), given)


def _largest(original: Call, *args: Any, **kwargs: Any) -> float | None:
    given = bind(original, args, kwargs).arguments
    largest = _model_parallel_max(-1.0 if given["stat"] is None else float(given["stat"]), given)
    return None if largest == -1 else largest


for _name, _wrapper in (("logical_and", _all_succeeded), ("reduce_max_stat", _largest)):
    _function = f"{_name}_across_model_parallel_group"
    PATCHES.wrap(
        f"megatron.training.utils.{_function}",
        moved={changes.TRAINING_UTILS_PACKAGE: f"megatron.training.utils.common_utils.{_function}"},
        reason="Megatron waits for the device two or three times, even in a group of one.",
    )(_wrapper)
