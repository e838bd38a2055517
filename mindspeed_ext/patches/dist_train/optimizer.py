"""One gradient norm and one overflow decision for all sub-models, and no optimizer if frozen."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from mindspeed_ext.dist_train import state
from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import swapped
from mindspeed_ext.utils.collectives import from_all_ranks

PATCHES = PatchSet()
#: A replica with no image skips its model, and would miss the collectives that these start there.
OVERLAPS = ("overlap_grad_reduce", "overlap_param_gather", "align_param_gather")
_QUESTIONS = ("prepare_grads", "get_grad_norm")
_METHODS = (*_QUESTIONS, "count_zeros", "step", "zero_grad")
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
def wrap_model(original: Call, *args: Any, **kwargs: Any) -> None:
    session, call = state.require_session(), bind(original, args, kwargs)
    given = call.arguments
    if session.model.forward_only:
        given["module"].requires_grad_(False)
        given.pop("full_param_layout", None)
    if not session.has_loss:
        given["ddp_config"] = replace(given["ddp_config"], **dict.fromkeys(OVERLAPS, False))
    with state.as_default_group():  # it has barriers for some kinds of buffer
        original(*call.args, **call.kwargs)
    if session.model.shares:  # its replicas may be ranks that the owner's layout has seeded apart
        with torch.no_grad():
            given["self"].broadcast_params()


@PATCHES.wrap(
    "megatron.core.optimizer.get_megatron_optimizer",
    reason="Joins the sub-models' norms and overflow checks; a frozen one gets an empty optimizer.",
)
def get_optimizer(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.optimizer import ChainedOptimizer

    session, config = state.require_session(), bind(original, args, kwargs).arguments["config"]
    if session.model.forward_only:
        optimizer = ChainedOptimizer([])
        optimizer.config, optimizer.step = config, lambda: (True, None, None)
    else:
        with state.as_default_group():
            optimizer = original(*args, **kwargs)
        clips_apart = getattr(config, "dsa_indexer_clip_grad", None)
        if type(optimizer) is not ChainedOptimizer or clips_apart:
            raise ConfigError(
                "--dist-train supports neither FSDP, nor layer-wise or split clipping."
            )
        for part in optimizer.chained_optimizers:
            if part.get_grad_stats_parallel_group() is None:  # the world
                part.get_grad_stats_parallel_group = lambda: session.group
        session.optimizers[session.model.name] = _Member(session.model.name, optimizer, config)
    if not session.model.shares:
        _join(session, optimizer)
    elif not session.model.forward_only:
        optimizer.step = functools.partial(_refuse_step, session.model)
    return optimizer


def _refuse_step(model: SubModel) -> None:
    raise model.error(f"the optimizer of '{model.shares}' steps it too, so step that one alone")


def _join(session: state.Session, optimizer: Any) -> None:
    """Let the owner's `optimizer` answer for the job, and step the colocated models' with it."""
    trained = [model for model in session.local_models if not model.forward_only]
    if missing := [model for model in trained if model.name not in session.optimizers]:
        raise missing[0].error(f"make its optimizer before that of '{session.model.name}'")
    if members := [session.optimizers.pop(model.name) for model in trained]:
        check_shared(session.trained_group, [member.settings for member in members])
        _Joined(session, members, optimizer)


def check_shared(group: Any, ours: list[dict[str, Any]]) -> None:
    """Refuse, on every rank of `group`, a setting that differs among those that give it."""
    everyone = [theirs for rank in from_all_ranks(ours, group) for theirs in rank]
    for name in sorted(set().union(*everyone)):
        if len(values := {theirs[name] for theirs in everyone if name in theirs}) > 1:
            raise ConfigError(f"all sub-models that train need the same {name}, not {values}.")


def total(session: state.Session, value: Any, group: Any) -> float:
    """The sum over the owners in `group` of a value that all ranks of each one agree on."""
    own = float(value or 0) if session.rank == session.ranks.start else 0.0
    summed = torch.tensor([own], dtype=torch.float32, device="cuda")
    torch.distributed.all_reduce(summed, group=group)
    return summed.item()


class _Member:
    """One sub-model's optimizer, and its methods as Megatron made them."""

    def __init__(self, name: str, optimizer: Any, config: Any) -> None:
        self.name, self.optimizer, parts = name, optimizer, optimizer.chained_optimizers
        self.own = {method: getattr(optimizer, method) for method in _METHODS}
        self.scalers = [scaler for part in parts if (scaler := getattr(part, "grad_scaler", None))]
        self.settings = {key: getattr(config, key) for key in _SHARED}
        self.settings["use of a loss scale"] = bool(self.scalers)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with state.use(self.name):
            return self.own[method](*args, **kwargs)


class _Joined:
    """Takes over the optimizers' methods whose answers must hold for the whole job.

    The last member asks all ranks during its step. The others then step on those answers.
    """

    def __init__(self, session: state.Session, members: list[_Member], owner: Any) -> None:
        self.session, self.members = session, members
        self.answers: dict[str, Any] = {}
        counts_zeros = members[-1].settings["log_num_zeros_in_grad"]
        for method in (*_QUESTIONS, "count_zeros") if counts_zeros else _QUESTIONS:
            setattr(members[-1].optimizer, method, functools.partial(self._ask, method))
            for member in members[:-1]:
                setattr(member.optimizer, method, functools.partial(self.answers.get, method))
        if members[0].optimizer is not owner:
            owner.step, owner.zero_grad = self.step, self.zero_grad

    def _ask(self, method: str) -> Any:
        self.answers[method] = getattr(self, method)()
        return self.answers[method]

    def step(self) -> Any:
        self.answers.clear()
        result = self.members[-1].call("step")
        for member in self.members[:-1]:
            member.call("step")
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for member in self.members:
            member.call("zero_grad", *args, **kwargs)

    def _each(self, method: str) -> list[float]:
        return [float(member.call(method) or 0) for member in self.members]

    def prepare_grads(self) -> bool:
        scalers = [scaler for member in self.members for scaler in member.scalers]
        if not scalers:
            return any(self._each("prepare_grads"))
        with ExitStack() as undecided:
            for scaler in scalers:
                undecided.enter_context(swapped(scaler, update=lambda overflow: None))
            overflow = torch.tensor([sum(self._each("prepare_grads"))], device="cuda")
        torch.distributed.all_reduce(overflow, group=self.session.trained_group)
        anywhere = overflow.item() > 0
        for scaler in scalers:
            scaler.update(anywhere)
        return anywhere

    def get_grad_norm(self) -> float:
        squared = sum(norm**2 for norm in self._each("get_grad_norm"))
        return total(self.session, squared, self.session.trained_group) ** 0.5

    def count_zeros(self) -> float:
        return total(self.session, sum(self._each("count_zeros")), self.session.trained_group)
