"""The whole graph's 1F1B, behind Megatron's `get_forward_backward_func`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from mindspeed_ext.patches.dist_train.optimizer import check_shared
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()
_UNSUPPORTED = (
    "virtual_pipeline_model_parallel_size",
    "defer_embedding_wgrad_compute",
    "num_microbatches_with_partial_activation_checkpoints",
    "overlap_moe_expert_parallel_comm",
)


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
    """Megatron's interface. `micro_batch_size` is this sub-model's own."""
    from mindspeed_ext.dist_train.pipeline import Step

    here = state.require_session()
    if p2p_communicator is not None:
        raise ConfigError("--dist-train does not support a p2p_communicator.")
    work = _Work(here, forward_step_func, _only(data_iterator), _only(model), num_microbatches)
    work.collect, work.starts_anew = collect_non_loss_data, first_val_step is not False
    config = work.config
    if not here.has_stepped:
        here.has_stepped = True
        scaling = {"calculate_per_token_loss": config.calculate_per_token_loss}
        check_shared(None, {} if here.model.forward_only else scaling)
    trains = not (forward_only or here.model.forward_only)
    step = Step(
        num_microbatches,
        micro_batch_size,
        training=not forward_only,
        sharded=config.sequence_parallel or here.model.context_parallel_size > 1,
        averaged=not config.calculate_per_token_loss,
        forward=work.forward,
        backward=work.backward,
    )
    with _timed(config, "forward-backward", 1, config.barrier_with_L1_time):
        with work.unsynced, torch.set_grad_enabled(trains and torch.is_grad_enabled()):
            if trains and config.no_sync_func is not None:
                work.unsynced.enter_context(_only(config.no_sync_func)())
            here.pipeline.run(step)
        if trains:
            work.finalize(**({"force_all_reduce": True} if force_all_reduce else {}))
    # Megatron's loop reads a first report on the last stage of any sub-model.
    return [{}] if state.is_pipeline_last_stage() and not work.has_loss else work.reports


def _only(value: Any) -> Any:
    if isinstance(value, list) and len(value) != 1:
        raise ConfigError("--dist-train does not support virtual pipeline stages.")
    return value[0] if isinstance(value, list) else value


@contextmanager
def _timed(config: Any, name: str, level: int, barrier: bool = False) -> Iterator[None]:
    if config.timers is not None:
        config.timers(name, log_level=level).start(barrier=barrier)
    yield
    if config.timers is not None:
        config.timers(name).stop()


class _Work:
    """This stage's computation, through Megatron's own forward step."""

    collect = False
    starts_anew = True

    def __init__(
        self, here: state.Session, step: Any, data: Any, model: Any, microbatches: int
    ) -> None:
        from megatron.core.utils import get_model_config

        self.here, self.step, self.data, self.model = here, step, data, model
        self.microbatches, self.config = microbatches, get_model_config(model)
        self.has_loss = state.is_pipeline_last_stage(is_global=True)
        self.reports: list[Any] = []
        self.tokens = torch.zeros([], dtype=torch.int, device="cuda")
        self.unsynced = ExitStack()
        for name in _UNSUPPORTED:
            if getattr(self.config, name, None):
                raise ConfigError(f"--dist-train does not support {name}.")

    def forward(self, microbatch: int, inputs: dict[str, Any]) -> Any:
        from megatron.core.pipeline_parallel import schedules

        here, outputs = self.here, []

        def hand_on(*args: Any) -> Any:
            """Megatron expects one tensor, and a loss from any sub-model's last stage."""
            outputs.append(self.step(*args)[0])
            return torch.zeros([], device="cuda"), lambda nothing, **_: (nothing, {})

        previous = inputs.pop(here.model.name, None)
        newer = {"cp_group_size": here.model.context_parallel_size, "is_last_stage": self.has_loss}
        here.inputs = inputs
        loss, tokens = schedules.forward_step(
            self.step if self.has_loss else hand_on,
            self.data,
            self.model,
            self.microbatches,
            previous if isinstance(previous, list) else [previous],
            self.reports if self.has_loss else [],
            self.config,
            collect_non_loss_data=self.collect,
            is_first_microbatch=self.starts_anew and microbatch == 0,
            current_microbatch=microbatch,
            **(newer if release.at_least("0.14") else {}),
        )
        here.inputs = {}
        self.tokens += tokens
        return loss[0] if self.has_loss else outputs[0]

    def backward(self, microbatch: int, pairs: list[tuple[torch.Tensor, Any]]) -> None:
        if microbatch == self.microbatches - 1:
            self.unsynced.close()
        with _timed(self.config, "backward-compute", 2):
            if self.has_loss and self.config.grad_scale_func is not None:
                pairs = [(self.config.grad_scale_func(pairs[0][0]), None)]
            if pairs := [pair for pair in pairs if pair[0].requires_grad]:
                torch.autograd.backward(*zip(*pairs, strict=True))

    def finalize(self, **options: Any) -> None:
        tokens = self._tokens() if self.config.calculate_per_token_loss else None
        if self.config.finalize_model_grads_func is not None:
            self.config.finalize_model_grads_func([self.model], tokens, **options)

    def _tokens(self) -> torch.Tensor:
        """A count that Megatron's sum over this sub-model's replicas turns into the job's."""
        here = self.here
        where = here.placement.layouts[here.model.name].dense.coordinate
        dp, cp, tp = (where(here.rank, axis) for axis in ("dp", "cp", "tp"))
        if not release.at_least("0.13"):  # there, each CP rank reports its whole replica's count
            tp, cp = tp + cp, 0
        total = self.tokens * (self.has_loss and tp == 0)
        torch.distributed.all_reduce(total, group=here.trained_group)
        return total * (dp == cp == 0)
