"""The order of a global batch, without ranks."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.dist_train import balance, config_file, samples
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.errors import ConfigError
from tests.dist_train import configs

SKEWED = random.Random(1).choices([0, 1, 2, 4, 8, 16], [30, 35, 15, 10, 6, 4], k=256)


def batches_of(folder, words, size=1, **extras):
    config = config_file.read(configs.write(folder, words, **extras))
    return Batches.of(Placement.of(config, configs.world_size(words), {}), size)


def loads(batches, name, order, costs):
    """By replica, the cost of each of its microbatches."""
    cut = batches.cuts[name]
    return [[sum(costs[at] for at in own) for own in cut.of(order, r)] for r in range(cut.dp)]


def waited(by_replica, ahead):
    """The time that replicas take if they meet after every `ahead` microbatches."""
    starts = range(0, len(by_replica[0]), ahead)
    return sum(max(sum(own[at : at + ahead]) for own in by_replica) for at in starts)


@given(st.data(), st.sampled_from([1, 2, 3, 6]), st.integers(1, 4), st.booleans(), st.booleans())
def test_every_sample_has_one_place_and_whole_microbatches_stay(data, tp, size, shares, whole):
    placing = (
        {"shares": "gpt", "run_ahead": data.draw(st.integers(1, 5))} if shares else {"span": 6}
    )
    owner = SubModel("gpt", 6, 1, tensor_model_parallel_size=tp, inputs=("vit",))
    batches = Batches.of(
        Placement.of(Config("", (SubModel("vit", 6, **placing), owner)), 6 if shares else 12, {}),
        size,
    )
    count = batches.multiple * data.draw(st.integers(1, 3))
    draw = random.Random(data.draw(st.integers())).choices
    work = {
        name: draw([0, 0.1, 1, 7, 1e9], k=count)
        for name in data.draw(st.sets(st.sampled_from(["vit", "gpt"])))
    }
    order = balance.order(batches, count, work, ["gpt"] * whole)
    assert sorted(order) == list(range(count))
    for start in range(0, count * whole, size):
        assert order[start] % size == 0
        assert order[start : start + size] == list(range(order[start], order[start] + size))


@pytest.mark.parametrize(("ahead", "excess"), [(1, 1.18), (2, 1.05), (8, 1.03), (32, 1.01)])
def test_replicas_on_shared_ranks_hardly_wait(tmp_path, ahead, excess):
    batches = batches_of(tmp_path, "vit:gpt gpt:8,tp2,pp2", vit={"run_ahead": ahead})
    orders = list(range(256)), balance.order(batches, 256, {"vit": SKEWED})
    before, after = (waited(loads(batches, "vit", order, SKEWED), ahead) for order in orders)
    assert after <= excess * sum(SKEWED) / 8 < before / 1.1


def test_an_encoder_on_its_own_ranks_gets_an_even_stream(tmp_path):
    batches = batches_of(tmp_path, "vit:2 gpt:4", size=4)
    by_replica = loads(batches, "vit", balance.order(batches, 256, {"vit": SKEWED}), SKEWED)
    mean = sum(SKEWED) / 32
    assert all(abs(load - mean) <= 2 for own in by_replica for load in own)


def test_equal_costs_keep_the_order(tmp_path):
    assert samples.ordered(batches_of(tmp_path, "vit:2 gpt:2"), [3] * 8, ()) == list(range(8))


def test_sub_models_count_by_their_configured_costs(tmp_path):
    extras = {
        name: {"cost": {"forward_ms": ms, "parameters": 1}} for name, ms in (("a", 1), ("b", 10))
    }
    batches = batches_of(tmp_path, "a:c b:c c:2,<a+b", **extras)
    given = [{"a": 10}, {"b": 1}, {"a": 1}, {"a": 1}]
    shares = [sorted(samples.ordered(batches, given, ())[replica::2]) for replica in range(2)]
    assert sorted(own[0] for own in shares) == [0, 1]


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), "3", None, [1], {"audio": 1}])
def test_a_bad_cost_is_refused(tmp_path, cost):
    with pytest.raises(ConfigError, match=r"cost must be a finite|no sub-model 'audio'"):
        samples.ordered(batches_of(tmp_path, "vit:1 gpt:1"), [1, cost], ())
