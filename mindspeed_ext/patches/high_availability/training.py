"""Tell the rescuer where Megatron's training loop is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.high_availability import files
from mindspeed_ext.patches.high_availability import resume
from mindspeed_ext.patches.high_availability.model_state import ModelState
from mindspeed_ext.patches.high_availability.rescue import Rescuer
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_TRAINING = "megatron.training.training"
_CHECKPOINTS = "megatron.training.checkpointing"
_OPTIMIZER = "megatron.core.optimizer.optimizer"
_OUTERMOST = 50


@dataclass
class _Run:
    rescuer: Rescuer | None = None
    #: The arithmetic of the step just taken, which older releases add up in a local variable.
    step_flops: float = 0


_run = _Run()


@PATCHES.wrap(
    f"{_CHECKPOINTS}.load_checkpoint",
    reason="Survivors may have saved a later step than the last checkpoint.",
    order=_OUTERMOST,
)
def load_rescued(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    if given["optimizer"] is None:
        return original(*args, **kwargs)
    model = ModelState(given["ddp_model"], given["optimizer"])
    if not (found := resume.find(model)):
        return original(*args, **kwargs)
    resume.load(found, model, given["opt_param_scheduler"])
    return found.progress["iteration"], found.progress["flops"]


@PATCHES.wrap(
    f"{_TRAINING}.train",
    reason="Watches for the job's end, and makes a rescued step an ordinary checkpoint.",
    order=_OUTERMOST,
)
def guarded_training(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
        files.prune(settings.get().save, rescuer.guard.alarm)


@PATCHES.wrap(
    f"{_CHECKPOINTS}.save_checkpoint",
    reason="A rank may die in the last save, too, which follows the training loop.",
    order=_OUTERMOST,
)
def guarded_save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (rescuer := _run.rescuer):
        return original(*args, **kwargs)
    with rescuer.guard.watching():
        result = original(*args, **kwargs)
    rescuer.follows = bind(original, args, kwargs).arguments["iteration"]
    _prune(rescuer)
    return result


@PATCHES.wrap(
    f"{_OPTIMIZER}.FP32Optimizer.step_with_ready_grads",
    f"{_OPTIMIZER}.MixedPrecisionOptimizer.step_with_ready_grads",
    reason="From here on, the weights are no longer those of the last finished step.",
    order=_OUTERMOST,
)
def begin_update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if rescuer := _run.rescuer:
        rescuer.guard.begin_update(rescuer.wait_for_all)
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{_OPTIMIZER}.ChainedOptimizer.step",
    reason="After a skipped update, too, the loop may change weights, as `--qk-clip` does.",
    order=_OUTERMOST,
)
def begin_skipped_update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    return begin_update(lambda: result)


@PATCHES.wrap(
    f"{_TRAINING}.num_floating_point_operations", reason="A checkpoint records the running total."
)
def note_flops(original: Callable[..., float], *args: Any, **kwargs: Any) -> float:
    _run.step_flops = original(*args, **kwargs)
    return _run.step_flops


@PATCHES.wrap(
    f"{_TRAINING}.training_log",
    reason="It is the first call at which a step's counters are up to date.",
    order=_OUTERMOST,
)
def finish_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if rescuer := _run.rescuer:
        rescuer.iteration = bind(original, args, kwargs).arguments["iteration"]
        rescuer.flops += _run.step_flops
        rescuer.finish_step()
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{_TRAINING}.evaluate", reason="It consumes validation samples, and may draw random numbers."
)
def after_evaluation(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _run.rescuer:
        _run.rescuer.finish_step()
    return result
