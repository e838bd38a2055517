"""On a resume, the checkpoint gives the optimizer its state, and the command line its settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints import formats, keys, parameter_groups, weights
from mindspeed_ext.patches.checkpoints.context import SPLITS, Load, counters, is_wanted
from mindspeed_ext.utils.collectives import collective_error, failing_together, from_all_ranks
from mindspeed_ext.utils.log import say

_TIED_TO_LAYOUT = ("dp_reshardable", "dp_zero_gather_scatter")
_GIVE_UP = "give up the optimizer's state with --no-load-optim"


def _parts(optimizer: Any) -> list[Any]:
    return [] if optimizer is None else getattr(optimizer, "chained_optimizers", [optimizer])


def _groups(part: Any) -> list[dict[str, Any]]:
    return [] if part.is_stub_optimizer else part.param_groups


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "step")}


def is_tied_to_layout(load: Load) -> bool:
    return _format(load) in _TIED_TO_LAYOUT


def _format(load: Load) -> str | None:
    """megatron-core 0.12 names it only within the optimizer's state."""
    own = load.common.get("optimizer")
    inside = own.get("param_state_sharding_type") if isinstance(own, dict) else None
    return (load.common.get("content_metadata") or {}).get("distrib_optim_sharding_type", inside)


def check(load: Load) -> None:
    """On every rank: refuse state that this optimizer cannot take."""
    if not load.loads_optimizer:
        return
    if not load.common.keys() & {"optimizer", "opt_param_scheduler", "lr_scheduler"}:
        if is_wanted("save_optim"):
            raise collective_error(
                f"{load.source.folder} holds no optimizer state. To go on without it, "
                "pass --no-load-optim."
            )
        say("The checkpoint has no optimizer state, as --no-save-optim asks, so that starts anew.")
        load.loads_optimizer = False
        return
    with failing_together():
        if not load.optimizer.is_stub_optimizer:
            _check_kind(load)
        if load.format == "torch" and load.flags.use_distributed_optimizer:
            _check_own_moments(load)


def _check_kind(load: Load) -> None:
    if change := load.changes({"--optimizer": "optimizer"}):
        raise ConfigError(f"{change}. Resume with the old one, or {_GIVE_UP}.")
    is_sharded = load.flags.use_distributed_optimizer
    was_sharded = getattr(load.saved_flags, "use_distributed_optimizer", is_sharded)
    if load.format == "torch" and "optimizer" not in load.common:
        raise ConfigError(f"{load.source.folder} was saved frozen. To train it, {_GIVE_UP}.")
    is_convertible = was_sharded and load.format == "torch_dist" and not is_tied_to_layout(load)
    if "optimizer" in load.common and was_sharded != is_sharded and not is_convertible:
        way = "with" if was_sharded else "without"
        raise ConfigError(
            f"the checkpoint was saved {way} --use-distributed-optimizer. Resume {way} it, "
            f"or {_GIVE_UP}."
        )
    if is_tied_to_layout(load) and (change := load.changes(SPLITS) or weights.regridded(load)):
        raise ConfigError(
            f"{change}, but the checkpoint's optimizer is in the {_format(load)} format. Resume "
            f"under the old layout and save once, or {_GIVE_UP}."
        )


def _check_own_moments(load: Load) -> None:
    """One replica reads this file, and the others would wait for it."""
    trained = (part for part in _parts(load.optimizer) if not part.is_stub_optimizer)
    groups = [getattr(part, "data_parallel_group", None) for part in trained]
    if any(group is not None and group.rank() == 0 for group in groups):
        path = formats.own_file(load.source.folder).with_name("distrib_optim.pt")
        formats.peek(path, f"To go on, {_GIVE_UP}.")


def check_tensors(load: Load, template: dict[str, Any]) -> None:
    """On every rank, in `torch_dist`. What is not loaded would be uninitialised memory."""
    assert load.contents is not None
    asked = {shard.key for shard in keys.tensors([template.get("optimizer")])}
    if missing := set().union(*from_all_ranks(asked - load.contents.shapes.keys())):
        raise collective_error(
            f"{load.source.folder} lacks {len(missing)} of the optimizer's tensors, such as "
            f"{min(missing)}. To go on, {_GIVE_UP}."
        )


def fit_saved_state(load: Load, saved: Any) -> None:
    """Megatron pairs saved and live groups by their settings, and needs a saved loss scale."""
    parts, states = _parts(load.optimizer), parameter_groups.parts(saved)
    for part, state in zip(parts, states, strict=False) if len(parts) == len(states) else ():
        groups = parameter_groups.inner(state)["param_groups"]
        if len(groups) == len(_groups(part)):
            for group, live in zip(groups, _groups(part), strict=True):
                group.update(_settings(live))
        if not state.get("grad_scaler"):
            state.pop("grad_scaler", None)


@contextmanager
def keeping_settings(load: Load) -> Iterator[None]:
    """Loading replaces each group's learning rates, betas, epsilon and momentum with saved ones."""
    parts = _parts(load.optimizer)
    before = [[_settings(group) for group in _groups(part)] for part in parts]
    scheduler = load.scheduler
    bounds = {name: getattr(scheduler, name, None) for name in ("max_lr", "min_lr")}
    yield
    if not load.resumes:
        return
    for part, settings in zip(parts, before, strict=True):
        for group, own in zip(_groups(part), settings, strict=True):
            group.update(own)
        if getattr(part, "grad_scaler", None) and part.grad_scaler.state_dict():
            _fit_loss_scale(load, part.grad_scaler)
    if scheduler is not None:
        _place_schedule(load)
        for group in (group for part in parts for group in _groups(part)):
            _follow_scheduler(load, group, bounds)
        scheduler.step(increment=0)


def _place_schedule(load: Load) -> None:
    """Without the optimizer's state, Megatron would begin the schedule anew in mid-run."""
    if load.loads_optimizer:
        return
    saved = load.common.get("opt_param_scheduler") or {}
    if saved and load.scheduler.use_checkpoint_opt_param_scheduler:
        load.scheduler.load_state_dict(saved)
    load.scheduler.num_steps = saved.get("num_steps", counters().consumed_train_samples)


def _follow_scheduler(load: Load, group: dict[str, Any], bounds: dict[str, Any]) -> None:
    """`--use-checkpoint-opt_param-scheduler` moves the scheduler's bounds, but a group's win."""
    decoupled = load.flags.decoupled_lr
    if decoupled is not None and group.get("max_lr") == decoupled:
        return
    for name, own in bounds.items():
        if name in group and (taken := getattr(load.scheduler, name)) != own:
            group[name] = taken * (group[name] / own) if own else taken


def _fit_loss_scale(load: Load, scaler: Any) -> None:
    state = scaler.state_dict()
    if change := load.changes({"--initial-loss-scale": "initial_loss_scale"}):
        say(f"The loss scale starts anew: {change}.")
        state["scale"] = state["scale"].new_full((1,), load.flags.initial_loss_scale)
    if load.changes({"--hysteresis": "hysteresis"}):
        state["hysteresis_tracker"] = scaler.hysteresis
    state["scale"] = state["scale"].maximum(scaler.min_scale)
    # The scale grows only when the count equals the window.
    state["growth_tracker"] = min(state["growth_tracker"], scaler.growth_interval - 1)
    scaler.load_state_dict(state)


def take_loaded_weights(load: Load) -> None:
    """Before 0.21, Megatron refreshes the optimizer's copies only in half precision."""
    is_half = load.flags.fp16 or load.flags.bf16
    has_copies = load.optimizer is not None and load.flags.optimizer_cpu_offload
    if has_copies and not (is_half or load.loads_optimizer):
        load.optimizer.reload_model_params()
