"""Give all sub-models one order of samples, and balance each global batch of it."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.dist_train import samples, state
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet
from mindspeed_ext.utils.collectives import from_all_ranks
from mindspeed_ext.utils.flags import as_list, flag
from mindspeed_ext.utils.log import say_once

PATCHES = PatchSet()
#: Each sub-model's validated arguments.
arguments: dict[str, Namespace] = {}
#: They change the global batch size during the run.
RESIZING = ("rampup_batch_size", "step_batch_size_schedule")
_TRAINING = "megatron.training.training"
_ROUTER_SETTINGS = ("moe_z_loss_coeff", "moe_expert_capacity_factor")


@PATCHES.wrap(
    "megatron.training.datasets.data_samplers.MegatronPretrainingRandomSampler.__init__",
    reason="The sampler's order depends on DP, which would part samples from their images.",
    since=changes.TRAINING_SAMPLERS,
)
def one_order(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _follow_one_order(self)


@PATCHES.wrap(
    f"{_TRAINING}.build_pretraining_data_loader",
    reason="The order of the cyclic sampler in `megatron.legacy` depends on the DP size.",
    until=changes.TRAINING_SAMPLERS,
    aliases=False,
)
def one_order_in_legacy(original: Call, *args: Any, **kwargs: Any) -> Any:
    loader = original(*args, **kwargs)
    if loader is not None and settings.get().dataloader_type == "cyclic":
        _follow_one_order(loader.batch_sampler)
    return loader


def _follow_one_order(sampler: Any) -> None:
    model = state.require_session().model
    span = _batches().cuts[model.name].span if model.shares else model.span or 1
    size, length = sampler.micro_batch_size, sampler.micro_batch_times_data_parallel_size
    own = slice(sampler.data_parallel_rank * size, (sampler.data_parallel_rank + 1) * size)
    _resample(sampler, length // span, length, lambda chunk: [chunk[own]])


@PATCHES.wrap(
    f"{_TRAINING}.build_train_valid_test_data_loaders",
    reason="Balances each global batch of a training set that has `sample_cost`.",
)
def balance_global_batches(original: Call, *args: Any, **kwargs: Any) -> Any:
    loaders = original(*args, **kwargs)
    cost = getattr(getattr(loaders[0], "dataset", None), "sample_cost", None)
    _check_agreement([] if loaders[0] is None else [cost is not None])
    recut = getattr(loaders[0], "recut", None)  # the loaders of `mindspeed_ext.data` have it
    if cost is None or (settings.get().dataloader_type == "external" and not recut):
        return loaders
    if resizing := [name for name in RESIZING if vars(settings.get()).get(name)]:
        raise ConfigError(f"a dataset with sample_cost cannot go with {flag(resizing[0])}.")
    session, batches = state.require_session(), _batches()
    whole = [name for name, own in arguments.items() if _needs_whole(name, own)]
    name, length = session.model.name, settings.get().global_batch_size
    replica = session.placement.coordinate(name, session.rank, "dp")

    def cut(chunk: list[int]) -> list[list[int]]:
        order = samples.ordered(batches, list(map(cost, chunk)), whole)
        return batches.cuts[name].of([chunk[at] for at in order], replica)

    recut = recut or functools.partial(_resample, loaders[0].batch_sampler, batches.samples)
    recut(length - length % batches.multiple, cut)
    kept = f", keeping the microbatches of {', '.join(whole)} whole" if whole else ""
    say_once(f"Balancing each global batch by sample_cost{kept}.")
    return loaders


def _check_agreement(has_cost: list[bool]) -> None:
    """A sub-model that alone reordered its samples would part them from the others'."""
    seen = state.require_session().balanced
    seen.update(*from_all_ranks(has_cost))
    if len(seen) > 1:
        raise ConfigError("give sample_cost to the training set of every sub-model, or of none.")


def _batches() -> Batches:
    placement = state.require_session().placement
    return Batches.of(placement, arguments[placement.config.main.name].micro_batch_size)


def _needs_whole(name: str, args: Namespace) -> bool:
    """Whether the gradient depends on which samples meet in a microbatch of this sub-model."""
    value = vars(args).get
    if args.num_experts:
        kinds = as_list(args.moe_router_load_balancing_type)
        factors = as_list(args.moe_aux_loss_coeff)
        by_step = "global_aux_loss" in kinds and any(factors)
        if by_step or value("moe_expert_rank_capacity_factor"):
            cause = "global_aux_loss" if by_step else "--moe-expert-rank-capacity-factor"
            raise ConfigError(
                f"a dataset with sample_cost cannot go with {cause} in '{name}', which depends on "
                "the other replicas' samples."
            )
        if any(factors) or "sinkhorn" in kinds or any(map(value, _ROUTER_SETTINGS)):
            return True
    averages = not args.calculate_per_token_loss or bool(value("mtp_num_layers"))
    return averages and name == state.require_config().last.name


def _resample(
    sampler: Any, microbatch: int, length: int, cut: Callable[[list[int]], list[list[int]]]
) -> None:
    """Make `sampler` yield what `cut` takes of every `length` samples of the common order."""
    stock = getattr(sampler, "stock", type(sampler))
    chunks = functools.partial(_chunks, stock, microbatch, length, [])

    def iterate(self: Any) -> Iterator[list[int]]:
        return (batch for chunk in chunks(self) for batch in cut(chunk))

    sampler.__class__ = type(stock.__name__, (stock,), {"__iter__": iterate, "stock": stock})


def _chunks(
    stock: Any, microbatch: int, length: int, pending: list[int], sampler: Any
) -> Iterator[list[int]]:
    """An epoch in the order of DP 1. Samples that fill no chunk wait for the next epoch."""
    whole = object.__new__(stock)
    vars(whole).update(vars(sampler), data_parallel_rank=0, data_parallel_size=1)
    whole.micro_batch_size = whole.micro_batch_times_data_parallel_size = microbatch
    whole.last_batch_size = whole.total_samples % microbatch
    cyclic, done = hasattr(sampler, "last_batch_size"), False
    while not done:
        done = not cyclic
        for batch in whole:
            sampler.consumed_samples = whole.consumed_samples
            pending += batch
            if len(pending) == length:
                chunk, done = pending.copy(), True
                pending.clear()
                yield chunk
    if not cyclic:
        pending.clear()
