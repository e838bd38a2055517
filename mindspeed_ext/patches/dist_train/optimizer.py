"""One gradient norm and one overflow decision for all sub-models, and no optimizer if frozen."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.dist_train.groups import swapped
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
#: A replica with no image skips its model, and would miss the collectives that these start there.
OVERLAPS = ("overlap_grad_reduce", "overlap_param_gather", "align_param_gather")
_SHARED = (
    "fp16",
    "loss_scale",
    "initial_loss_scale",
    "min_loss_scale",
    "loss_scale_window",
    "hysteresis",
    "clip_grad",
    "log_num_zeros_in_grad",
)


@PATCHES.wrap(
    "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel.__init__",
    reason="Frozen sub-models get no gradient buffers, and encoders may skip a microbatch.",
)
def wrap_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    here, call = state.require_session(), bind(original, args, kwargs)
    given = call.arguments
    if here.model.forward_only:
        given["module"].requires_grad_(False)
        given.pop("full_param_layout", None)
    if not here.has_loss:
        given["ddp_config"] = replace(given["ddp_config"], **dict.fromkeys(OVERLAPS, False))
    with state.alone():  # it has barriers for some kinds of buffer
        original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "megatron.core.optimizer.get_megatron_optimizer",
    reason="Joins the sub-models' norms and overflow checks; a frozen one gets an empty optimizer.",
)
def get_optimizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.optimizer import ChainedOptimizer

    here, config = state.require_session(), bind(original, args, kwargs).arguments["config"]
    if here.model.forward_only:
        optimizer = ChainedOptimizer([])
        optimizer.config, optimizer.step = config, lambda: (True, None, None)
        return optimizer
    with state.alone():
        optimizer = original(*args, **kwargs)
    if type(optimizer) is not ChainedOptimizer or getattr(config, "dsa_indexer_clip_grad", None):
        raise ConfigError("--dist-train supports neither FSDP, nor layer-wise or split clipping.")
    for part in optimizer.chained_optimizers:
        if part.get_grad_stats_parallel_group() is None:  # the world
            part.get_grad_stats_parallel_group = lambda: here.group
    joined = _Joined(here, optimizer, config)
    shared = {name: getattr(config, name) for name in _SHARED}
    check_shared(here.trained_group, shared | {"use of a loss scale": bool(joined.scalers)})
    return optimizer


def check_shared(group: Any, ours: dict[str, Any]) -> None:
    """Refuse, on every rank of `group`, a setting that differs among those that give it."""
    everyone: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(everyone, ours, group)
    for name in sorted(set().union(*everyone)):
        if len(values := {theirs[name] for theirs in everyone if name in theirs}) > 1:
            raise ConfigError(f"all sub-models that train need the same {name}, not {values}.")


def total(here: state.Session, value: Any, group: Any) -> float:
    """The sum over the sub-models in `group` of a value that all ranks of each one agree on."""
    own = float(value or 0) if here.rank == here.ranks.start else 0.0
    summed = torch.tensor([own], dtype=torch.float32, device="cuda")
    torch.distributed.all_reduce(summed, group=group)
    return summed.item()


class _Joined:
    """Takes over the methods of one optimizer whose answers must hold for the whole job."""

    def __init__(self, here: state.Session, optimizer: Any, config: Any) -> None:
        self.here, parts = here, optimizer.chained_optimizers
        self.scalers = [scaler for part in parts if (scaler := getattr(part, "grad_scaler", None))]
        self.own_prepare, optimizer.prepare_grads = optimizer.prepare_grads, self.prepare_grads
        self.own_norm, optimizer.get_grad_norm = optimizer.get_grad_norm, self.get_grad_norm
        if config.log_num_zeros_in_grad:
            self.own_zeros, optimizer.count_zeros = optimizer.count_zeros, self.count_zeros

    def prepare_grads(self) -> bool:
        if not self.scalers:
            return bool(self.own_prepare())
        with ExitStack() as undecided:
            for scaler in self.scalers:
                undecided.enter_context(swapped(scaler, update=lambda overflow: None))
            overflow = torch.tensor([float(self.own_prepare())], device="cuda")
        torch.distributed.all_reduce(overflow, group=self.here.trained_group)
        anywhere = overflow.item() > 0
        for scaler in self.scalers:
            scaler.update(anywhere)
        return anywhere

    def get_grad_norm(self) -> float:
        squared = float(self.own_norm() or 0) ** 2
        return total(self.here, squared, self.here.trained_group) ** 0.5

    def count_zeros(self) -> float:
        return total(self.here, self.own_zeros(), self.here.trained_group)
