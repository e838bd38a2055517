"""What a file sets must narrow the search, and not end it or lead to a refusal in training."""

import pytest

from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.costs import Machine
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.plan.auto.options import EP, TP, Options
from mindspeed_ext.plan.auto.prediction import Problem
from mindspeed_ext.plan.auto.search import search
from mindspeed_ext.plan.auto.stages import FIRST, LAST

SHAPE = {"num_layers": 8, "hidden_size": 512, "num_attention_heads": 8, "seq_length": 512}


def posed(args, cost=(), **pinned):
    config = Config("", (SubModel("gpt", 1, args=SHAPE | args, cost=dict(cost), **pinned),))
    return Problem(config, {"gpt": frozenset(pinned)}, 4, 8, Machine())


@pytest.mark.parametrize(
    ("args", "tps", "pps"),
    [
        ({}, {1, 2, 4}, {1, 2, 3, 4}),
        ({FIRST: 3}, {1, 2}, {2}),
        ({FIRST: 1, LAST: 1}, {1}, {3, 4}),
        ({FIRST: None}, {1, 2, 4}, {1, 2, 4}),
        ({"ffn_hidden_size": 1026}, {1, 2}, {1, 2, 3, 4}),
        ({"num_experts": 2, "sequence_parallel": False}, {1}, {1, 2, 3, 4}),
    ],
)
def test_only_degrees_that_suit_the_arguments_are_tried(args, tps, pps):
    problem = posed(args)
    grids = [g for own in Options(problem, problem.config.last).grids.values() for g in own]
    assert ({tp for tp, _, _ in grids}, {pp for _, pp, _ in grids}) == (tps, pps)
    assert search(problem).best.config.last.pipeline_model_parallel_size in pps


def test_pinned_degrees_that_training_would_refuse_are_refused():
    with pytest.raises(ConfigError, match=f"'gpt': {EP} is 2, but it has no experts"):
        search(posed({}, **{EP: 2}))
    with pytest.raises(ConfigError, match="'gpt': experts under TP need sequence_parallel"):
        search(posed({"num_experts": 2, "sequence_parallel": False}, **{TP: 2}))
    assert search(posed({"num_experts": 2}, **{EP: 2})).best.config.last.degrees[EP] == 2


def test_fewer_parameters_than_the_embedding_has():
    assert search(posed({}, {"parameters": 0, "vocab_size": 100})).best.step_time > 0
