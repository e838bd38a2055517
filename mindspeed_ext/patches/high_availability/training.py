"""Tell the rescuer where Megatron's training loop is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.high_availability import files
from mindspeed_ext.patches.high_availability.model_state import ModelState
from mindspeed_ext.patches.high_availability.rescue import Rescuer
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_TRAINING = "megatron.training.training"
_OPTIMIZER = "megatron.core.optimizer.optimizer"
_OUTERMOST = 50


@dataclass
class _Run:
    rescuer: Rescuer | None = None
    #: The arithmetic of the step just taken, which older releases add up in a local variable.
    step_flops: float = 0


_run = _Run()


def is_on() -> bool:
    return bool(settings.get().enable_high_availability)


@PATCHES.wrap(
    f"{_TRAINING}.train",
    reason="Watches for the job's end, and makes a rescued step an ordinary checkpoint.",
    order=_OUTERMOST,
)
def guarded_training(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.training.checkpointing import save_checkpoint

    given = bind(original, args, kwargs).arguments
    trained = given["model"], given["optimizer"], given["opt_param_scheduler"]
    _run.rescuer = None
    rescuer = Rescuer(ModelState(*trained[:2]), trained[2])
    if rescuer.iteration > (tracker.read(settings.get().save) or 0):
        save_checkpoint(rescuer.iteration, *trained, rescuer.flops, given["checkpointing_context"])
    _prune(rescuer)
    rescuer.finish_step()
    _run.rescuer = rescuer
    with rescuer.guard.watching():
        return original(*args, **kwargs)


def _prune(rescuer: Rescuer) -> None:
    if dist.get_rank() == 0:
        files.prune(settings.get().save, rescuer.guard.rescue_folder)


@contextmanager
def guarding_save(iteration: int) -> Iterator[None]:
    """A rank may die in the last save, too, which follows the training loop."""
    if not (rescuer := _run.rescuer):
        yield
        return
    with rescuer.guard.watching():
        yield
    rescuer.follows = iteration
    _prune(rescuer)


@PATCHES.wrap(
    f"{_OPTIMIZER}.FP32Optimizer.step_with_ready_grads",
    f"{_OPTIMIZER}.MixedPrecisionOptimizer.step_with_ready_grads",
    reason="From here on, the weights are no longer those of the last finished step.",
    order=_OUTERMOST,
)
def begin_update(original: Call, *args: Any, **kwargs: Any) -> Any:
    if rescuer := _run.rescuer:
        rescuer.guard.begin_update(rescuer.wait_for_all)
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{_OPTIMIZER}.ChainedOptimizer.step",
    reason="After a skipped update, too, the loop may change weights, as `--qk-clip` does.",
    order=_OUTERMOST,
)
def begin_skipped_update(original: Call, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    return begin_update(lambda: result)


@PATCHES.wrap(
    f"{_TRAINING}.num_floating_point_operations", reason="A checkpoint records the running total."
)
def note_flops(original: Call, *args: Any, **kwargs: Any) -> float:
    _run.step_flops = original(*args, **kwargs)
    return _run.step_flops


@PATCHES.wrap(
    f"{_TRAINING}.training_log",
    reason="The log is the first call at which a step's counters are up to date.",
    order=_OUTERMOST,
)
def finish_step(original: Call, *args: Any, **kwargs: Any) -> Any:
    if rescuer := _run.rescuer:
        rescuer.iteration = bind(original, args, kwargs).arguments["iteration"]
        rescuer.flops += _run.step_flops
        rescuer.finish_step()
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{_TRAINING}.evaluate", reason="Evaluation consumes samples, and may draw random numbers."
)
def after_evaluation(original: Call, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _run.rescuer:
        _run.rescuer.finish_step()
    return result
