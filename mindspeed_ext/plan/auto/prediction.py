"""A job to plan, and what a placement of it is predicted to do."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from mindspeed_ext.dist_train import balance
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.costs import Cost, Machine
from mindspeed_ext.dist_train.placement import Placement, Stage
from mindspeed_ext.dist_train.schedule import Schedule
from mindspeed_ext.plan.auto.simulator import Demand, Simulator, Span
from mindspeed_ext.plan.auto.stages import stage_costs

#: By sub-model, the units of each sample of one global batch.
Units = dict[str, list[float]]
STEPS = 4


@dataclass(frozen=True)
class Problem:
    #: The sub-models and their graph. Of their placement, only what `pinned` names counts.
    config: Config
    pinned: dict[str, frozenset[str]]
    world_size: int
    global_batch_size: int
    machine: Machine
    #: None leaves it to the search.
    micro_batch_size: int | None = None
    balanced: bool = True
    per_token_loss: bool = False

    @cached_property
    def costs(self) -> dict[str, Cost]:
        return {model.name: Cost.of(model, self.machine) for model in self.config.models}

    @cached_property
    def steps(self) -> list[Units]:
        """Global batches to simulate. The first has the heaviest sample of each sub-model."""
        drawn = {model.name: self._draw(model) for model in self.config.models}
        size = self.global_batch_size
        starts = range(0, STEPS * size, size)
        return [{name: units[at : at + size] for name, units in drawn.items()} for at in starts]

    def _draw(self, model: SubModel) -> list[float]:
        listed, size = list(model.cost.get("units", (1,))), self.global_batch_size
        if len(listed) >= STEPS * size:
            units = listed[: STEPS * size]
        else:  # every step gets the listed proportions, as nearly as its size allows
            draw, units = random.Random(model.model_index), []
            for _ in range(STEPS):
                batch = listed * (size // len(listed)) + draw.sample(listed, size % len(listed))
                units += draw.sample(batch, size)
        if max(units[:size]) < max(listed):
            units[units.index(max(units[:size]))] = max(listed)
        return units

    def work(self, units: Units) -> dict[str, list[float]]:
        """By sub-model, each sample's seconds on one device."""
        rates = {m.name: self.costs[m.name].unit(m.forward_only) for m in self.config.models}
        return {name: [rate * count for count in units[name]] for name, rate in rates.items()}

    @cached_property
    def ideal(self) -> float:
        """All of a step's computation, divided by the devices."""
        totals = (sum(map(sum, self.work(units).values())) for units in self.steps)
        return fmean(totals) / self.world_size

    @property
    def whole(self) -> list[str]:
        """The sub-models whose microbatches balance must keep."""
        last = None if self.per_token_loss else self.config.last
        return [m.name for m in self.config.models if m is last or m.args.get("num_experts")]


@dataclass(frozen=True)
class Prediction:
    schedule: Schedule
    micro_batch_size: int
    step_time: float
    #: By rank: its peak bytes, and the part of the last simulated step in which it waits.
    memory: list[float]
    idle: list[float]
    #: The last simulated step, and when it starts and ends.
    spans: list[Span]
    period: tuple[float, float]

    @property
    def config(self) -> Config:
        return self.schedule.batches.placement.config


def schedule_of(problem: Problem, config: Config, micro_batch_size: int) -> Schedule:
    batches = Batches.of(Placement.of(config, problem.world_size, {}), micro_batch_size)
    return Schedule(batches, batches.microbatches(problem.global_batch_size))


def demands(problem: Problem, schedule: Schedule, units: Units) -> dict[Stage, Demand]:
    """What one global batch asks of each stage, in the order that training would give it."""
    batches, size = schedule.batches, problem.global_batch_size
    order = list(range(size))
    if problem.balanced:
        order = balance.order(batches, size, problem.work(units), problem.whole)
    found = {}
    for model in batches.placement.config.models:
        cut = batches.cuts[model.name]
        shares = (
            np.array(units[model.name], float)[order].reshape(-1, cut.replica_set, cut.share).sum(2)
        )
        for number, cost in enumerate(
            stage_costs(model, problem.costs[model.name], problem.machine)
        ):
            found[Stage(model.name, number)] = Demand.of(cost, shares, model.forward_only)
    return found


def predict(problem: Problem, schedule: Schedule, steps: int = STEPS) -> Prediction:
    simulator, ends = Simulator(schedule, problem.machine), [0.0]
    for units in problem.steps[:steps]:
        ends.append(simulator.step(demands(problem, schedule, units)))
    config = schedule.batches.placement.config
    if steps > 1 and not simulator.trained.all():  # from the second step, frozen ranks start early
        ends.pop(0)
    busy = np.zeros(problem.world_size)
    for first, seconds in _busy(simulator.spans):
        busy[first : first + len(seconds)] += seconds
    return Prediction(
        schedule,
        schedule.batches.cuts[config.main.name].share,
        (ends[-1] - ends[0]) / (len(ends) - 1),
        simulator.peak.tolist(),
        (1 - busy / (ends[-1] - ends[-2])).clip(0, 1).tolist(),
        simulator.spans,
        (ends[-2], ends[-1]),
    )


def _busy(spans: list[Span]) -> Iterator[tuple[int, np.ndarray]]:
    totals: dict[tuple[int, int, int], np.ndarray] = {}
    for span in spans:
        key = span.rank, span.width, len(span.start)
        totals[key] = totals.get(key, 0) + (span.end - span.start)
    return ((rank, seconds.repeat(width)) for (rank, width, _), seconds in totals.items())
