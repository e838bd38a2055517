"""The whole graph's 1F1B, behind Megatron's `get_forward_backward_func`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release, site
from mindspeed_ext.patches.dist_train.optimizer import check_shared
from mindspeed_ext.patches.documents.relay import with_bounds
from mindspeed_ext.patching import PatchSet
from mindspeed_ext.rules import book
from mindspeed_ext.utils.flags import as_list

PATCHES = PatchSet()


@PATCHES.replace(
    "megatron.core.pipeline_parallel.schedules.get_forward_backward_func",
    reason="One schedule has to span all sub-models.",
    when=state.is_on,
)
def get_forward_backward_func(*args: Any, **kwargs: Any) -> Callable[..., list[Any]]:
    return forward_backward


def forward_backward(
    *,
    forward_step_func: Callable[..., Any],
    data_iterator: Any,
    model: Any,
    num_microbatches: int,
    micro_batch_size: int,
    forward_only: bool = False,
    collect_non_loss_data: bool = False,
    first_val_step: bool | None = None,
    force_all_reduce: bool = False,
    p2p_communicator: Any = None,
    # Shapes travel with the tensors, and the groups are those of parallel_state.
    seq_length: int | None = None,
    decoder_seq_length: int | None = None,
    adjust_tensor_shapes_fn: Any = None,
    pg_collection: Any = None,
) -> list[Any]:
    """Megatron's interface. The sizes are those of the sub-model that owns this rank.

    `model` and `data_iterator` list one for each of `dist_train.get_local_names()`.
    """
    session = state.require_session()
    if p2p_communicator is not None:
        raise ConfigError("--dist-train does not support a p2p_communicator.")
    size, microbatches = _job_sizes(session, micro_batch_size, num_microbatches)
    cuts = session.pipeline.plan(size, microbatches, not forward_only)[0].batches.cuts
    works = {
        name: _Work(name, forward_step_func, data, chunk, microbatches // cuts[name].span)
        for name, chunk, data in _parts(session, model, data_iterator)
    }
    *_, owner = works.values()
    trained = [work for work in works.values() if not (forward_only or work.frozen)]
    if not session.has_stepped:
        session.has_stepped = True
        scaling = (not work.averaged for work in works.values() if not work.frozen)
        check_shared(None, [{"calculate_per_token_loss": per_token} for per_token in scaling])
    with _timed(owner.config, "forward-backward", 1, owner.config.barrier_with_L1_time):
        with ExitStack() as unsynced:
            for work in works.values():
                work.collect, work.starts_anew = collect_non_loss_data, first_val_step is not False
                unsynced.enter_context(work.unsynced)
            for work in trained:
                work.begin_training()
            session.pipeline.run(size, microbatches, not forward_only, works)
        tokens = _job_tokens(session, owner) if trained and not trained[0].averaged else None
        for work in reversed(trained):
            work.finalize(tokens, **({"force_all_reduce": True} if force_all_reduce else {}))
    # Megatron's loop reads a first report on the last stage of any sub-model.
    return [{}] if state.is_pipeline_last_stage() and not owner.has_loss else owner.reports


def _job_sizes(session: state.Session, size: int, count: int) -> tuple[int, int]:
    """The main micro-batch size and the job's number of microbatches, from the owner's."""
    layouts, span = session.placement.layouts, session.model.span or 1
    main = session.placement.config.main.name
    main_size, rest = divmod(size * layouts[session.model.name].dp // span, layouts[main].dp)
    if session.model.shares:
        raise session.model.error("run the schedule outside dist_train.use: it runs all sub-models")
    if rest:
        raise session.model.error(
            f"micro_batch_size {size} fits no size of '{main}'. Give each sub-model the size that "
            "dist_train.get_micro_batch_size returns."
        )
    return main_size, count * span


def _parts(session: state.Session, model: Any, data: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, the model and the data iterator of each sub-model on this rank."""
    from megatron.core.utils import get_model_config

    names, models = state.get_local_names(), as_list(model)
    if len(models) == 1:
        config = get_model_config(models[0])
        models = [
            each.follow(models[0], config) for each in session.colocated_models.values()
        ] + models
    iterators = [None] * len(names) if data is None else as_list(data)
    if len(models) != len(names) or len(iterators) != len(names):
        raise ConfigError(
            f"this rank needs one model and one data iterator for each of {', '.join(names)}, not "
            f"{len(models)} and {len(iterators)}. There are no virtual pipeline stages."
        )
    return zip(names, models, iterators, strict=True)


def _job_tokens(session: state.Session, owner: "_Work") -> torch.Tensor:
    axes = ("tp",) if release.has(changes.LOCAL_TOKEN_COUNTS) else ("tp", "cp")
    is_copy = any(session.placement.coordinate(owner.name, session.rank, axis) for axis in axes)
    total = owner.tokens * (owner.has_loss and not is_copy)
    torch.distributed.all_reduce(total, group=session.trained_group)
    return total


@contextmanager
def _timed(config: Any, name: str, level: int, barrier: bool = False) -> Iterator[None]:
    if config.timers is not None:
        config.timers(name, log_level=level).start(barrier=barrier)
    yield
    if config.timers is not None:
        config.timers(name).stop()


class _Work:
    """This stage's computation, through Megatron's own forward step."""

    collect = trains = False
    starts_anew = True

    def __init__(self, name: str, step: Any, data: Any, model: Any, microbatches: int) -> None:
        from megatron.core.utils import get_model_config

        self.session, self.name = state.require_session(), name
        self.model, self.microbatches, self.config = model, microbatches, get_model_config(model)
        placement = self.session.placement
        own, last = placement.config.named(name), placement.last_stage(placement.config.last.name)
        self.has_loss = placement.stage_of(self.session.rank, name) == last
        self.frozen, self.averaged = own.forward_only, not self.config.calculate_per_token_loss
        self.sharded = self.config.sequence_parallel or own.context_parallel_size > 1
        self.reports: list[Any] = []
        self.tokens = torch.zeros([], dtype=torch.int, device="cuda")
        self.unsynced = ExitStack()
        if not self.session.has_stepped:
            site.check(vars(self.config) | {"dist_train": True}, topics=[book.DIST_TRAIN])
        with state.use(name):
            self.step, self.data = with_bounds(step, data, microbatches)

    def begin_training(self) -> None:
        self.trains = torch.is_grad_enabled()
        if self.config.no_sync_func is not None:
            self.unsynced.enter_context(as_list(self.config.no_sync_func)[-1]())

    def forward(self, number: int, inputs: dict[str, Any]) -> Any:
        with state.use(self.name), torch.set_grad_enabled(self.trains):
            return self._forward(number, inputs)

    def _forward(self, microbatch: int, inputs: dict[str, Any]) -> Any:
        from megatron.core.pipeline_parallel import schedules

        session, outputs = self.session, []

        def hand_on(*args: Any) -> Any:
            """Megatron expects one tensor, and a loss from any sub-model's last stage."""
            outputs.append(self.step(*args)[0])
            return torch.zeros([], device="cuda"), lambda nothing, **_: (nothing, {})

        previous = inputs.pop(self.name, None)
        newer = {
            "cp_group_size": session.model.context_parallel_size,
            "is_last_stage": self.has_loss,
        }
        session.inputs = inputs
        loss, tokens = schedules.forward_step(
            self.step if self.has_loss else hand_on,
            self.data,
            self.model,
            self.microbatches,
            as_list(previous),
            self.reports if self.has_loss else [],
            self.config,
            collect_non_loss_data=self.collect,
            is_first_microbatch=self.starts_anew and microbatch == 0,
            current_microbatch=microbatch,
            **(newer if release.has(changes.FORWARD_STEP_ARGUMENTS) else {}),
        )
        session.inputs = {}
        self.tokens += tokens
        return loss[0] if self.has_loss else outputs[0]

    def backward(self, number: int, pairs: list[tuple[torch.Tensor, Any]]) -> None:
        if number == self.microbatches - 1:
            self.unsynced.close()
        with state.use(self.name), _timed(self.config, "backward-compute", 2):
            if self.has_loss and self.config.grad_scale_func is not None:
                pairs = [(self.config.grad_scale_func(pairs[0][0]), None)]
            if pairs := [pair for pair in pairs if pair[0].requires_grad]:
                torch.autograd.backward(*zip(*pairs, strict=True))

    def finalize(self, tokens: torch.Tensor | None, **options: Any) -> None:
        """`tokens` are the job's. One replica reports them, as Megatron sums over replicas."""
        if tokens is not None:
            axes = ("dp", "cp") if release.has(changes.LOCAL_TOKEN_COUNTS) else ("dp",)
            where = (
                self.session.placement.coordinate(self.name, self.session.rank, a) for a in axes
            )
            tokens = tokens * (not any(where))
        if self.config.finalize_model_grads_func is not None:
            with state.use(self.name):
                self.config.finalize_model_grads_func([self.model], tokens, **options)
