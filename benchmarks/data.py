"""Time `prepare_dataloader` beside torch's and torchdata's loaders, as replica 0 of 8."""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from mindspeed_ext.data import prepare_dataloader

REPLICAS, BATCH = 8, 8


class Tokens:
    """Windows of a token array, as a language model reads them."""

    def __init__(self, size: int, length: int) -> None:
        self.size, self.length = size, length
        self.tokens = numpy.arange(1 << 22, dtype=numpy.uint16)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = index * self.length % (len(self.tokens) - self.length - 1)
        window = torch.from_numpy(self.tokens[start : start + self.length + 1].astype(numpy.int64))
        return {"tokens": window[:-1], "labels": window[1:], "loss_mask": torch.ones(self.length)}


def ours(dataset: Any, workers: int = 0) -> Any:
    world = dist.group.WORLD
    return prepare_dataloader(dataset, BATCH, True, num_workers=workers, process_group=world)


def plain(dataset: Any, workers: int = 0) -> Any:
    return DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset), num_workers=workers)


def stateful(dataset: Any, workers: int = 0) -> Any:
    sampler = StatefulDistributedSampler(dataset)
    return StatefulDataLoader(dataset, BATCH, sampler=sampler, num_workers=workers)


def per_batch(make: Any, dataset: Any, workers: int, count: int = 300) -> Callable[[], float]:
    def run() -> float:
        batches = iter(make(dataset, workers))
        next(batches)
        started = time.perf_counter()
        assert sum(1 for _ in itertools.islice(batches, count)) == count
        return (time.perf_counter() - started) / count

    return run


def to_first_batch(make: Any, dataset: Any, halfway: bool) -> Callable[[], float]:
    """From nothing to the first batch, of the epoch or of its second half."""
    skipped = len(dataset) // REPLICAS // BATCH // 2 * halfway
    state = None
    if halfway and make is ours:
        state = {**ours(dataset).state_dict(), "position": skipped * BATCH * REPLICAS}
    elif halfway and make is stateful:
        loader = stateful(range(len(dataset)))
        sum(1 for _ in itertools.islice(loader, skipped))
        state = loader.state_dict()

    def run() -> float:
        started, loader = time.perf_counter(), make(dataset)
        if state:
            loader.load_state_dict(state)
        elif halfway:  # it has no state; skipping indices is the cheapest way there
            rest = itertools.islice(loader.batch_sampler, skipped, None)
            loader = DataLoader(dataset, batch_sampler=rest)
        next(iter(loader))
        return time.perf_counter() - started

    return run


def report(case: str, timer: Any, *arguments: Any, repeats: int) -> None:
    runs = [timer(make, *arguments) for make in (ours, plain, stateful)]
    best = numpy.min([[run() for run in runs] for _ in range(repeats)], axis=0) * 1000
    times = " | ".join(f"{each:.3g}" if each < 100 else f"{each:,.0f}" for each in best)
    print(f"| {case} | {times} | {min(best[1:]) / best[0]:,.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=20_000_000, help="samples of the large set")
    large = parser.parse_args().large
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=REPLICAS)
    print(
        "| Case | Ours, ms | torch, ms | torchdata, ms | Speed vs the better |\n" + "|---" * 5 + "|"
    )
    small = Tokens(50_000, 4096)
    report("A batch of bare integers", per_batch, range(50_000), 0, repeats=7)
    report("A batch of 4,096-token samples", per_batch, small, 0, repeats=7)
    report("The same through a worker", per_batch, small, 1, repeats=3)
    for dataset, repeats in ((small, 7), (Tokens(large, 4096), 1)):
        for name, halfway in (("First batch", False), ("Resume in mid-epoch", True)):
            case = f"{name}, {len(dataset):,} samples"
            report(case, to_first_batch, dataset, halfway, repeats=repeats)


if __name__ == "__main__":
    main()
