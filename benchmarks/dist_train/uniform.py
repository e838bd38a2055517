"""The best that one layout for the whole model can do, by the planner's costs and simulator.

It may choose TP, PP, the micro-batch size and recomputation for either part, and may cut the chain
of encoder and language-model layers anywhere. Samples come in the data's order, as in Megatron.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.dist_train.placement import Stage
from mindspeed_ext.plan.auto import stages
from mindspeed_ext.plan.auto.prediction import STEPS, Problem, schedule_of
from mindspeed_ext.plan.auto.simulator import Demand, Simulator

#: What an encoder layer counts for when the chain is cut, against its mean time.
EMPHASES = (0.7, 1, 1.3, 1.7, 2.5)


class Uniform(NamedTuple):
    tp: int
    size: int
    #: For each stage, its layers of the encoder and of the language model.
    layers: tuple[tuple[int, int], ...]
    recomputed: tuple[bool, bool]

    def describe(self, world_size: int) -> str:
        pp = len(self.layers)
        names = [name for name, on in zip(("vit", "gpt"), self.recomputed, strict=True) if on]
        text = f"TP {self.tp} x PP {pp} x DP {world_size // self.tp // pp}"
        text += f", {' and '.join(names)} recomputed" * bool(names)
        return f"{text}; micro-batch size {self.size}"


def stage_costs(problem: Problem, layout: Uniform) -> list[dict[str, stages.StageCost]]:
    """For each stage, the parts that it holds layers of."""
    found: list[dict[str, stages.StageCost]] = [{} for _ in layout.layers]
    for at, model in enumerate(problem.config.models):
        placed = replace(
            model,
            world_size=problem.world_size,
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=len(layout.layers),
            args=model.args | (stages.RECOMPUTE if layout.recomputed[at] else {}),
        )
        cost, counts = problem.costs[model.name], [pair[at] for pair in layout.layers]
        for parts, count, end in zip(found, counts, accumulate(counts), strict=True):
            if count:
                ends = end == count, end == cost.layers
                parts[model.name] = stages.stage_cost(placed, cost, problem.machine, count, *ends)
    return found


def simulate(problem: Problem, layout: Uniform, steps: int) -> tuple[float, float]:
    """The seconds of a step, and the peak bytes."""
    degrees = {"tensor_model_parallel_size": layout.tp}
    degrees["pipeline_model_parallel_size"] = len(layout.layers)
    whole = replace(problem.config.last, world_size=problem.world_size, inputs=(), **degrees)
    schedule = schedule_of(problem, Config("", (whole,)), layout.size)
    simulator, costs = Simulator(schedule, problem.machine), stage_costs(problem, layout)
    shape = -1, schedule.batches.cuts[whole.name].dp, layout.size
    for units in problem.steps[:steps]:
        shares = {name: np.reshape(counts, shape).sum(2) for name, counts in units.items()}
        demands = (
            functools.reduce(
                operator.add, (Demand.of(c, shares[n], False) for n, c in parts.items())
            )
            for parts in costs
        )
        end = simulator.step({Stage(whole.name, at): d for at, d in enumerate(demands)})
    return end / steps, simulator.peak.max()


def _cuts(problem: Problem, pp: int) -> Iterator[tuple[tuple[int, int], ...]]:
    vit, gpt = problem.costs.values()
    mean = np.mean([units["vit"] for units in problem.steps])
    for emphasis in EMPHASES:
        weights = [emphasis * mean * vit.forward / vit.layers] * vit.layers
        weights += [gpt.forward * (1 - gpt.head) / gpt.layers] * gpt.layers
        middles = np.cumsum(weights) - np.array(weights) / 2
        stage = (middles * pp / (sum(weights) + gpt.forward * gpt.head)).astype(int)
        parts = stage[: vit.layers], stage[vit.layers :]
        yield tuple(tuple(int((part == n).sum()) for part in parts) for n in range(pp))


def best(problem: Problem) -> tuple[Uniform, float, float]:
    """The fastest layout that fits, its seconds and its peak bytes."""
    world, switches = problem.world_size, list(product((False, True), repeat=2))
    layouts = {
        Uniform(tp, size, cut, recomputed)
        for tp, pp in product((1, 2, 4, 8), repeat=2)
        if world % (tp * pp) == 0
        for size, cut, recomputed in product((1, 2), _cuts(problem, pp), switches)
    }
    for steps, kept in ((1, 12), (STEPS, 1)):
        timed = ((*simulate(problem, layout, steps), layout) for layout in layouts)
        fitting = sorted(entry for entry in timed if entry[1] <= problem.machine.memory)[:kept]
        layouts = {layout for *_, layout in fitting}
    seconds, memory, layout = fitting[0]
    return layout, seconds, memory
