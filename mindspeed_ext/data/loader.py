"""torchdata's loader, with a position that holds for any DP size and any number of workers."""

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.stateful import Stateful

from mindspeed_ext import dist_train
from mindspeed_ext.data.batches import BatchSampler, Cutter, require_count
from mindspeed_ext.data.seeding import ScratchRng, SeededDataset, derive_seed
from mindspeed_ext.data.transfer import InWorker
from mindspeed_ext.errors import ConfigError

#: Of `Loader.state_dict()`.
FORMAT_VERSION = 1


class Loader(StatefulDataLoader):
    """What `prepare_dataloader` returns. Each `iter()` is an epoch, or the rest of a loaded one."""

    collate_fn: Any

    def __init__(self, dataset: Any, batches: BatchSampler, **options: Any) -> None:
        self._source, self._batches, self._options = dataset, batches, options
        self._stateful = isinstance(dataset, Stateful)
        if self._stateful and options.get("persistent_workers"):
            raise ConfigError("a dataset with a state_dict cannot have persistent_workers.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")
            super().__init__(
                SeededDataset(dataset),
                batch_sampler=batches,
                generator=torch.Generator(),  # or starting it would draw from dropout's
                **{"snapshot_every_n_steps": int(self._stateful), **options},
            )
        if self.num_workers:
            self.collate_fn = InWorker(self.collate_fn)
        # As on a loader with a DistributedSampler. DataLoader refuses to have them assigned.
        self.__dict__.update(
            sampler=batches, batch_size=batches.share.batch_size, drop_last=batches.drop_last
        )

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or else the next one."""
        return self._batches.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. A loaded position within that epoch is kept."""
        self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        batches, config = self._batches, dist_train.state.config
        if config and any(model.shares or model.span for model in config.models):
            raise ConfigError(
                "with `shares` or `span`, sub-models would end an epoch at different samples: "
                "read loader.stream_from(consumed_samples) instead of the loader."
            )
        if batches.begun:
            batches.place(batches.epoch + 1, 0)
        batches.begun = True
        return _Epoch(self._read(), batches)

    def _read(self) -> "_Reader":
        batches = self._batches
        assert self.generator is not None
        self.generator.manual_seed(derive_seed(batches.seed, batches.epoch, batches.share.rank, 1))
        return _Reader(super().__iter__(), self.num_workers > 0)

    def stream_from(self, consumed_samples: int = 0) -> "Stream":
        """Whole batches without end, after the first `consumed_samples` of the whole job.

        Epochs follow each other with no sample dropped or repeated. The loader's own position is
        neither used nor moved.
        """
        if self._stateful:
            raise ConfigError(
                "a count of consumed samples cannot restore a dataset that has a state_dict; "
                "iterate the loader, and save its state_dict()."
            )
        consumed = require_count("consumed_samples", consumed_samples)
        batches = dataclasses.replace(self._batches, endless=True)
        batches.place(*divmod(consumed, batches.order.size))
        return Stream(Loader(self._source, batches, **self._options))

    def _identity(self) -> dict[str, Any]:
        """What must stay the same for a saved position to mean the same samples."""
        batches = self._batches
        identity = {
            "order": batches.order.name,
            "samples": batches.order.size,
            "seed": batches.seed,
        }
        if self._stateful:
            share = batches.share
            identity.update(
                dp_rank=share.rank, dp_size=share.replicas, num_workers=self.num_workers
            )
        return identity

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, the same on every rank, unless the dataset adds its own state."""
        place = {"epoch": self._batches.epoch, "position": self._batches.position}
        state = {"version": FORMAT_VERSION, **self._identity(), **place}
        if self._stateful:
            pending = self.next_iter_state or {}
            state["dataset"] = pending if self._iterator is None else super().state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version = state_dict.get("version") if isinstance(state_dict, dict) else None
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"the loader's state has format version {version!r}; "
                f"this mindspeed_ext reads version {FORMAT_VERSION}."
            )
        for name, own in self._identity().items():
            if (saved := state_dict.get(name)) != own:
                raise ConfigError(
                    f"the loader's state was saved with {name}={saved!r}, and this loader has "
                    f"{name}={own!r}, so it cannot continue from there."
                )
        size = self._batches.order.size
        self._batches.place(
            require_count("the saved epoch", state_dict.get("epoch")),
            require_count("the saved position", state_dict.get("position"), most=size),
        )
        super().load_state_dict(state_dict.get("dataset", {}))


class Stream(Iterator[Any]):
    """An endless iterator of batches. Its workers start when the first one is asked for."""

    def __init__(self, loader: Loader) -> None:
        self.dataset, self._loader = loader.dataset, loader
        self._source: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._source is None:
            self._source = self._loader._read()
        return next(self._source)

    def balance(self, global_batch_size: int, size: int, **options: Any) -> "Stream":
        """Balance by the dataset's `sample_cost(index)`. The arguments are `get_samples`'."""
        if not hasattr(self.dataset, "sample_cost"):
            raise ConfigError("balancing needs a dataset with a sample_cost(index) method.")
        name = dist_train.get_dist_model_config().name

        def cut(indices: list[int]) -> list[list[int]]:
            costs = [self.dataset.sample_cost(index) for index in indices]
            with dist_train.use(name):
                batches = dist_train.get_samples(global_batch_size, size, costs, **options)
            return [[indices[at] for at in batch] for batch in batches]

        self.recut(require_count("global_batch_size", global_batch_size, 1), cut)
        return self

    def recut(self, length: int, cut: Cutter) -> None:
        """Of every `length` indices of the common order, read the batches that `cut` picks."""
        if self._source is not None:
            raise ConfigError("a stream can be balanced only before its first batch.")
        self._loader._batches.cutting = length, cut


class _Reader(Iterator[Any]):
    """torchdata's iterator. Not a generator, which the error of one batch would end."""

    def __init__(self, source: Any, has_workers: bool) -> None:
        self._source = source
        self._counter = "_rcvd_idx" if has_workers else "_sampler_iter_yielded"
        self._first = getattr(source, self._counter)
        # Without workers the dataset is read in the training process, whose RNG must not move.
        self._around = nullcontext if has_workers else ScratchRng().fork_rng

    def __next__(self) -> Any:
        with self._around():
            return next(self._source)

    @property
    def taken(self) -> int:
        """The batches that were handed out or raised; not those that are late or prefetched."""
        return int(getattr(self._source, self._counter) - self._first)


class _Epoch(Iterator[Any]):
    """Keeps the position after the last batch that was handed out."""

    def __init__(self, reader: _Reader, batches: BatchSampler) -> None:
        self._reader: _Reader | None = reader
        self._batches, self._epoch, self._start = batches, batches.epoch, batches.position

    def __next__(self) -> Any:
        batches = self._batches
        if self._reader is None:
            raise StopIteration
        try:
            batch = next(self._reader)
        except StopIteration:
            self._reader = None
            batches.place(self._epoch + 1, 0)
            raise
        position = self._start + self._reader.taken * batches.share.microbatch
        batches.epoch, batches.position = self._epoch, min(position, batches.order.size)
        return batch
