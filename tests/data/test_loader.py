"""The loader in one process. A replica's place is given to it directly."""

import collections
import io
import itertools
import json
import multiprocessing
import random
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    get_worker_info,
)

from mindspeed_ext.data import Loader, prepare_dataloader
from mindspeed_ext.data.batches import BatchSampler, Share
from mindspeed_ext.data.order import Shuffled
from mindspeed_ext.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:This .* (fork|worker processes)")
FORK = {"multiprocessing_context": "fork"}


class Noisy:
    """Each sample is its index and a draw from each global generator."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, random.random(), numpy.random.rand(), torch.rand(()).item()


def replicas(size, count, batch_size, drop_last=False, recut=False, **options):
    shares = (Share(rank, count, batch_size, recut) for rank in range(count))
    samplers = (BatchSampler(Shuffled(size, 7), share, 7, drop_last) for share in shares)
    return [Loader(Noisy(size), each, collate_fn=list, **options) for each in samplers]


def joined(sources, steps=None):
    """The job's samples in order: each microbatch is its replicas' batches, one after another."""
    microbatches = itertools.islice(zip(*sources, strict=True), steps)
    return [sample for parts in microbatches for part in parts for sample in part]


def indices(samples):
    return [sample[0] for sample in samples]


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


sizes, degrees = st.integers(1, 70), st.integers(1, 4)


@settings(max_examples=40)
@given(sizes, degrees, degrees, st.booleans())
def test_an_epoch_reads_each_sample_once_and_gives_replicas_equal_batches(size, dp, batch, drop):
    loaders = replicas(size, dp, batch, drop)
    epochs = [list(loader) for loader in loaders]
    assert len({tuple(map(len, epoch)) for epoch in epochs}) == 1
    assert len(epochs[0]) == len(loaders[0])
    read, order = indices(joined(epochs)), indices(joined(replicas(size, 1, 1)))
    assert sorted(order) == list(range(size))
    expected = size - size % (dp * batch) if drop else size + -size % dp
    assert read == (order * dp)[:expected]


@settings(max_examples=40)
@given(sizes, degrees, degrees, degrees, degrees, st.integers(0, 6))
def test_a_state_continues_under_any_dp_and_batch_size(size, dp, batch, new_dp, new_batch, steps):
    before, after = replicas(size, dp, batch), replicas(size, new_dp, new_batch)
    read = joined(before, min(steps, len(before[0])))[:size]
    states = [through_a_file(loader.state_dict()) for loader in before]
    assert all(state == states[0] for state in states)
    for loader in after:
        loader.load_state_dict(states[0])
        loader.sampler.set_epoch(0)  # as a loop written for DistributedSampler does
    read += joined(after)
    reference = replicas(size, 1, 1)
    assert indices(read[:size]) == indices(joined(reference))
    assert indices(joined(after)[:size]) == indices(joined(reference))


@settings(max_examples=30)
@given(sizes, degrees, degrees, st.integers(0, 200))
def test_a_stream_joins_the_epochs_from_any_count(size, dp, batch, consumed):
    (reference,) = replicas(size, 1, size)
    streams = [loader.stream_from(consumed) for loader in replicas(size, dp, batch)]
    read = indices(joined(streams, 5))
    reference.set_epoch(consumed // size)
    epochs = [i for _ in range(len(read) // size + 2) for i in indices(joined([reference]))]
    assert read == epochs[consumed % size :][: 5 * dp * batch]


@pytest.mark.lane
def test_workers_resume_mid_epoch_with_the_same_random_draws():
    def loader(**options):
        return prepare_dataloader(Noisy(23), 2, shuffle=True, collate_fn=list, **options)

    plain = loader()
    whole = list(plain) + list(plain)
    first = loader(num_workers=2, **FORK)
    read = list(itertools.islice(first, 5))
    second = loader(num_workers=1, persistent_workers=True, **FORK)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert read + list(second) + list(second) == whole
    draws = [draw for batch in whole for sample in batch for draw in sample[1:]]
    assert len(set(draws)) == len(draws)  # across workers, epochs and generators


def test_draws_survive_a_change_of_dp_and_other_cuts_of_the_microbatch():
    assert joined(replicas(24, 2, 3)) == joined(replicas(24, 4, 3))
    assert joined(replicas(23, 3, 2, recut=True)) == joined(replicas(23, 2, 3, recut=True))


def test_small_and_large_tensors_arrive_whole_from_a_worker():
    sample = {
        "tokens": torch.arange(6).view(2, 3).t(),
        "half": torch.ones(2, dtype=torch.bfloat16),
        "image": torch.rand(300_000),
        "name": "a",
    }
    (batch,) = prepare_dataloader([sample] * 2, 2, num_workers=1, **FORK)
    expected = torch.utils.data.default_collate([sample] * 2)
    assert batch.pop("name") == expected.pop("name")
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert (batch["tokens"].is_shared(), batch["image"].is_shared()) == (False, True)
    assert batch["tokens"].add_(1).sum() == 42


def worker_seed(samples):
    return get_worker_info().seed


def test_workers_have_their_own_seeds_and_get_them_again():
    def seeds():
        loaders = replicas(8, 2, 2, num_workers=2, **FORK)
        for loader in loaders:
            loader.collate_fn = worker_seed
        return [seed for loader in loaders for seed in loader]

    assert len(set(first := seeds())) == 4
    assert seeds() == first


def test_reading_leaves_the_training_generators_alone():
    def draws(disturb):
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
        disturb()
        return Noisy(1)[0]

    loader = prepare_dataloader(Noisy(9), 2, distributed_sampler_cls=RandomSampler)
    assert draws(lambda: [list(loader), list(loader)]) == draws(lambda: None)


def test_each_pass_reshuffles_even_after_a_break():
    loader = prepare_dataloader(range(50), 10, shuffle=True)
    firsts = [next(iter(loader)).tolist() for _ in range(3)]
    assert len(set(map(tuple, firsts))) == 3
    loader.set_epoch(1)
    assert next(iter(loader)).tolist() == firsts[1]
    other = prepare_dataloader(range(50), 10, shuffle=True, seed=1)
    assert next(iter(other)).tolist() != firsts[0]
    assert [batch.tolist() for batch in prepare_dataloader(range(5), 2)] == [[0, 1], [2, 3], [4]]


def test_the_shuffle_is_even_and_needs_no_memory():
    small = Shuffled(4, 0)
    counts = collections.Counter(tuple(small.at(e, numpy.arange(4))) for e in range(720))
    assert len(counts) == 24
    assert sum((count - 30) ** 2 / 30 for count in counts.values()) < 50  # chi-squared, p = 0.001
    order = Shuffled(100_003, 0).at(0, numpy.arange(100_003))
    assert numpy.array_equal(numpy.sort(order), numpy.arange(100_003))
    assert abs(numpy.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01
    huge = prepare_dataloader(range(10**15), 64, shuffle=True).stream_from(5 * 10**15 - 1)
    assert len(set(next(huge).tolist())) == 64


@pytest.mark.parametrize("cls", [DistributedSampler, RandomSampler])
def test_a_sampler_class_gives_the_order(cls):
    def loader():
        return prepare_dataloader(range(20), 4, True, 3, distributed_sampler_cls=cls)

    first, second = loader(), loader()
    epochs = [torch.cat(list(first)).tolist() for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[1]) == list(range(20))
    assert next(second.stream_from(18)).tolist() == epochs[0][18:] + epochs[1][:2]
    if cls is DistributedSampler:
        assert epochs[0] == list(DistributedSampler(range(20), 1, 0, seed=3))


class Counting(Noisy):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index, self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_keeps_its_own_state(workers):
    def loader(count=workers):
        options = FORK if count else {}
        return prepare_dataloader(Counting(14), 2, num_workers=count, collate_fn=list, **options)

    first, second = loader(), loader()
    read = list(itertools.islice(first, 3))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert read + list(second) == list(loader())
    with pytest.raises(ConfigError, match="num_workers"):
        loader(1).load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match="state_dict"):
        first.stream_from(4)


def test_the_dataset_is_still_the_users_also_after_pickling():
    import pickle

    loader = prepare_dataloader(TensorDataset(torch.arange(6)), 4)
    assert isinstance(loader.dataset, TensorDataset)
    assert (len(loader.dataset), loader.batch_size) == (6, 4)
    assert pickle.loads(pickle.dumps(loader.dataset)).__getitems__([(0, [5])]) == [(5,)]


class Stream(IterableDataset):
    def __iter__(self):
        yield 0


class Nothing:
    def __init__(self, dataset):
        self.indices = []

    def __iter__(self):
        return iter(self.indices)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"seed": None}, "seed"),
        ({"num_workers": -1}, "num_workers"),
        ({"dataset": []}, "empty"),
        ({"dataset": Stream()}, "IterableDataset"),
        ({"dataset": iter([1])}, "__len__"),
        ({"batch_size": 9, "drop_last": True}, "leaves no batch"),
        ({"sampler": [0]}, "distributed_sampler_cls"),
        ({"distributed_sampler_cls": RandomSampler(range(8))}, "must be a class"),
        ({"distributed_sampler_cls": Nothing}, "indices"),
        ({"in_order": False}, "in_order"),
        ({"workers": 2}, "'workers'"),
        ({"persistent_workers": True}, "persistent_workers"),
        ({"process_group": -100}, "process_group"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        prepare_dataloader(**{"dataset": range(8), "batch_size": 2, **arguments})


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"seed": 1}, {"samples": 9}, {"order": "x"}, {"position": 9}, {"epoch": "0"}],
    ids=str,
)
def test_a_state_of_another_loader_is_refused_and_changes_nothing(change):
    loader = prepare_dataloader(range(8), 2)
    state = loader.state_dict()
    with pytest.raises(ConfigError, match=next(iter(change))):
        loader.load_state_dict({**state, "epoch": 3, **change})
    assert loader.state_dict() == state


@pytest.mark.lane
def test_a_state_of_format_1_continues_with_the_same_samples():
    fixture = json.loads((Path(__file__).parent / "state_v1.json").read_text())
    loader = prepare_dataloader(range(1000), 8, shuffle=True, seed=5)
    loader.load_state_dict(fixture["state"])
    assert next(iter(loader)).tolist() == fixture["next"]


class OneCorrupt(Noisy):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("corrupt image")
        return index


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, **FORK}], ids=["inline", "workers"])
def test_reading_goes_on_after_a_sample_that_raises(options, streamed):
    loader = prepare_dataloader(OneCorrupt(8), 2, collate_fn=list, **options)
    batches = loader.stream_from(0) if streamed else iter(loader)
    assert next(batches) == [0, 1]
    with pytest.raises(OSError, match="corrupt image"):
        next(batches)
    assert [next(batches), next(batches)] == [[4, 5], [6, 7]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, **FORK}], ids=["inline", "workers"])
def test_the_saved_position_counts_a_skipped_batch(options):
    loader = prepare_dataloader(OneCorrupt(8), 2, collate_fn=list, **options)
    batches = iter(loader)
    next(batches)
    with pytest.raises(OSError):
        next(batches)
    next(batches)
    resumed = prepare_dataloader(OneCorrupt(8), 2, collate_fn=list)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [[6, 7]]


def test_the_saved_position_does_not_count_a_timeout():
    gate = multiprocessing.get_context("fork").Event()
    options = {"num_workers": 1, **FORK}
    loader = prepare_dataloader(Noisy(8), 2, collate_fn=lambda _: gate.wait(), **options)
    batches = iter(loader)
    loader._iterator._timeout = 0.01  # as an option, it would also limit the worker's start
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    gate.set()
    loader._iterator._timeout = 0
    next(batches)
    assert loader.state_dict()["position"] == 2
