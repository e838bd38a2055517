"""Check a loader's arguments, and find this rank's share of the data."""

import inspect
import os
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from mindspeed_ext.data.batches import BatchSampler, Share, require_count
from mindspeed_ext.data.loader import Loader
from mindspeed_ext.data.order import Order, Sampled, Sequential, Shuffled
from mindspeed_ext.dist_train import state as dist_train
from mindspeed_ext.errors import ConfigError

_TAKEN = {
    "sampler": "give its class as distributed_sampler_cls",
    "batch_sampler": "give a sampler's class as distributed_sampler_cls",
    "generator": "give seed",
    "in_order": "batches always come in order, or no position could be saved",
}


def prepare_dataloader(
    dataset: Any,
    batch_size: int,
    shuffle: bool = False,
    seed: int = 1024,
    drop_last: bool = False,
    pin_memory: bool = False,
    num_workers: int = 0,
    distributed_sampler_cls: Any = None,
    process_group: Any = None,
    **options: Any,
) -> Loader:
    """A loader of `batch_size` samples of each microbatch, chosen by this rank's DP rank.

    It communicates with no other rank. `options` go to torchdata's `StatefulDataLoader`.
    """
    _check_options(options)
    seed = require_count("seed", seed)
    rank, replicas = _place(process_group)
    share = Share(rank, replicas, require_count("batch_size", batch_size, 1), dist_train.is_on())
    order = _order(dataset, bool(shuffle), seed, distributed_sampler_cls)
    if drop_last and order.size < share.microbatch:
        raise ConfigError(
            f"drop_last leaves no batch: the dataset has {order.size} samples, and a microbatch "
            f"takes batch_size {batch_size} x DP {replicas} = {share.microbatch}."
        )
    batches = BatchSampler(order, share, seed, bool(drop_last))
    workers = require_count("num_workers", num_workers)
    try:
        return Loader(dataset, batches, pin_memory=pin_memory, num_workers=workers, **options)
    except ValueError as error:
        raise ConfigError(f"prepare_dataloader: {error}") from error


def _check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name in _TAKEN:
            raise ConfigError(f"prepare_dataloader takes no {name}: {_TAKEN[name]}.")
        if name not in inspect.signature(StatefulDataLoader.__init__).parameters:
            raise ConfigError(f"prepare_dataloader has no option {name!r}.")


def _order(dataset: Any, shuffle: bool, seed: int, sampler_cls: Any) -> Order:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexed:
        raise ConfigError(
            "prepare_dataloader needs a dataset with __len__ and __getitem__, not an "
            f"IterableDataset or a stream; it got a {type(dataset).__name__}."
        )
    if len(dataset) == 0:
        raise ConfigError("prepare_dataloader got an empty dataset.")
    if sampler_cls is None:
        return Shuffled(len(dataset), seed) if shuffle else Sequential(len(dataset))
    if not callable(sampler_cls):
        raise ConfigError(
            f"distributed_sampler_cls must be a class, not a {type(sampler_cls).__name__} object."
        )
    return Sampled(sampler_cls, dataset, shuffle, seed)


def _place(group: Any) -> tuple[int, int]:
    """This rank's DP rank and size."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"process_group must be a group that holds this rank, not {group!r}.")
        return group.rank(), group.size()
    started = dist.is_initialized()
    if (dist.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))) == 1:
        return 0, 1
    parallel_state = sys.modules.get("megatron.core.parallel_state")
    if parallel_state is None or not parallel_state.model_parallel_is_initialized():
        raise ConfigError(
            "prepare_dataloader needs initialize_model_parallel to have been called, or a "
            "process_group: otherwise every rank would read the same samples."
        )
    return parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
