"""The ways to lay one sub-model out, each with a rough time and memory to rank it by."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from statistics import fmean
from typing import Any, NamedTuple

from mindspeed_ext.dist_train.config import FROZEN_AHEAD, SubModel
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.plan.auto import stages
from mindspeed_ext.plan.auto.prediction import Problem
from mindspeed_ext.plan.auto.stages import StageCost

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
MOST_STAGES, MOST_ENCODER_STAGES = 32, 4


class Option(NamedTuple):
    model: SubModel
    #: Of a step on its slowest stage; and what that adds to the others' time, if they wait for it.
    seconds: float
    delay: float
    memory: float


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


class Options:
    """Those of one sub-model."""

    def __init__(self, problem: Problem, model: SubModel) -> None:
        self.problem, self.model, self.cost = problem, model, problem.costs[model.name]
        self.pinned = problem.pinned[model.name]
        self._check_pins()
        units = problem.steps[0][model.name]
        self.mean, self.most = fmean(units), max(units)
        #: By number of ranks, its (TP, PP, DP).
        self.grids: dict[int, list[tuple[int, int, int]]] = {}
        for tp, pp, dp in product(self._tps(), self._pps(), divisors(problem.global_batch_size)):
            world = tp * pp * dp * model.context_parallel_size
            if world <= problem.world_size and self._allows("world_size", world):
                self.grids.setdefault(world, []).append((tp, pp, dp))
        self.layouts = functools.cache(self._layouts)
        self.own = functools.cache(self._own)
        self.shared = functools.cache(self._shared)

    def _check_pins(self) -> None:
        """Refuse degrees that the file sets and training would not take."""
        model, experts = self.model, self.model.args.get("num_experts")
        model.check_experts(experts)
        whole = model.args.get("sequence_parallel") is False and not model.forward_only
        if experts and whole and model.tensor_model_parallel_size > 1:
            raise model.error("experts under TP need sequence_parallel, which args turns off")

    def _allows(self, key: str, value: Any) -> bool:
        return key not in self.pinned or getattr(self.model, key) == value

    def _choices(self, key: str, usual: list[Any]) -> list[Any]:
        return [getattr(self.model, key)] if key in self.pinned else usual

    def _tps(self) -> list[int]:
        value = self.model.args.get
        heads = value("num_query_groups") or value("num_attention_heads") or 1
        length = (value("seq_length") or 1) // self.model.context_parallel_size
        widths = (value(name) or 0 for name in ("ffn_hidden_size", "moe_ffn_hidden_size"))
        most = gcd(heads, length, *widths, self.problem.machine.devices_per_node)
        if value("num_experts") and value("sequence_parallel") is False:  # experts need it for TP
            most = 1
        return self._choices(TP, divisors(most))

    def _pps(self) -> list[int]:
        most = MOST_STAGES if self.model is self.problem.config.last else MOST_ENCODER_STAGES
        usual = filter(self._suits_ends, range(1, min(most, self.cost.layers) + 1))
        return self._choices(PP, list(usual))

    def _suits_ends(self, pp: int) -> bool:
        """Whether `pp` stages can have the first and last stages that the file sets, if any."""
        given = self.model.args
        ends = [given[key] for key in (stages.FIRST, stages.LAST) if key in given]
        if not ends:
            return True
        try:
            placed = replace(self.model, pipeline_model_parallel_size=pp)
            stages.layers_by_stage(placed, self.cost.layers)
        except ConfigError:
            return False
        return pp > 1 or not any(ends)

    def _layouts(self, world: int) -> list[tuple[SubModel, list[StageCost]]]:
        models = (model for grid in self.grids.get(world, ()) for model in self._on(world, *grid))
        return [(m, stages.stage_costs(m, self.cost, self.problem.machine)) for m in models]

    def _on(self, world: int, tp: int, pp: int, dp: int) -> Iterator[SubModel]:
        given = self.model.args
        cut = {} if {stages.FIRST, stages.LAST} & given.keys() else stages.split(self.cost, pp)
        if cut is None:
            return
        args = ({"sequence_parallel": True} if tp > 1 else {}) | cut | given
        is_set = "recompute_granularity" in given or self.model.forward_only
        recomputing = [{}] if is_set or not self.cost.hidden else [{}, stages.RECOMPUTE]
        eps = divisors(gcd(given.get("num_experts") or 1, dp))
        for ep, more in product(self._choices(EP, eps), recomputing):
            if dp * self.model.context_parallel_size % ep == 0:
                degrees: dict[str, Any] = {TP: tp, PP: pp, EP: ep}
                yield replace(self.model, world_size=world, args=more | args, **degrees)

    def _busy(self, model: SubModel, costs: list[StageCost], share: int) -> tuple[float, ...]:
        """On the slowest stage: the seconds of a step, of a unit, and of a microbatch."""
        unit, overhead = max((cost.forward + cost.backward, cost.overhead) for cost in costs)
        rounds = self.problem.global_batch_size // (stages.replicas(model) * share)
        one = share * self.mean * unit + overhead
        return rounds * one + max(cost.reduce + cost.update for cost in costs), unit, one

    def _memory(self, costs: list[StageCost], share: int, held: int, deeper: int = 1) -> float:
        """`held` microbatches wait on the last stage, and `deeper` more on each before it."""
        heaviest = self.most + (share - 1) * self.mean / 2
        return max(
            cost.resident
            + cost.passing * heaviest
            + cost.kept * max(heaviest, (held + deeper * after) * share * self.mean)
            for after, cost in enumerate(reversed(costs))
        )

    def last(self, size: int) -> Iterator[Option]:
        """As the sub-model with the loss, at micro-batch size `size`."""
        for model, costs in (layout for world in self.grids for layout in self.layouts(world)):
            count, rest = divmod(self.problem.global_batch_size, stages.replicas(model) * size)
            if not rest:
                busy, _, one = self._busy(model, costs, size)
                memory = self._memory(costs, size, 1, deeper=count >= len(costs))
                yield Option(model, busy + (len(costs) - 1) * one, 0, memory)

    def _spans(self, model: SubModel, samples: int, size: int) -> Iterator[tuple[int, int]]:
        """Spans with their shares: the least, and the least that splits no microbatch."""
        dp, batch = stages.replicas(model), self.problem.global_batch_size
        usual = {dp // gcd(samples, dp), dp // gcd(samples // size, dp)}
        for span in self._choices("span", sorted(usual)):
            if dp % span == samples * span % dp == batch % (samples * span) == 0:
                yield span, samples * span // dp

    def _own(self, world: int, samples: int, size: int, after: int) -> list[Option]:
        """The best two on `world` ranks of its own, with `after` stages following."""
        found = []
        for model, costs in () if "shares" in self.pinned else self.layouts(world):
            for span, share in self._spans(model, samples, size):
                busy, unit, one = self._busy(model, costs, share)
                stall = max(self.most * unit - one * (1 + after / span), 0)
                memory = self._memory(costs, share, 2 + after // span)
                if memory <= self.problem.machine.memory:
                    placed = replace(model, span=span if span > 1 else None)
                    found.append(Option(placed, busy, one * len(costs) / 2 + stall / 2, memory))
        return sorted(found, key=lambda option: option.seconds + option.delay)[:2]

    def _shared(self, owner: str, world: int, samples: int, size: int, depth: int) -> list[Option]:
        """On the ranks of `owner`, which has `depth` stages between its first and the loss."""
        if not self._allows("shares", owner) or self.pinned & {"world_size", "shares"} == {
            "world_size"
        }:
            return []
        found = []
        for model, costs in self.layouts(world):
            if len(costs) > 1 and PP not in self.pinned:
                continue
            for span, share in self._spans(model, samples, size):
                busy, unit, _ = self._busy(model, costs, share)
                rounds = self.problem.global_batch_size // (samples * span)
                usual = sorted({min(2**n, rounds) for n in range(6)})
                for ahead in self._choices(
                    "run_ahead", [FROZEN_AHEAD] if model.forward_only else usual
                ):
                    wave, level = span * ahead, share * min(ahead, rounds) * self.mean
                    held = min(ahead * (1 - -depth // wave), rounds)
                    waste = (max(self.most - level, 0) + min(self.most - self.mean, 1)) * unit / 2
                    seconds = busy + waste * (1 + rounds / ahead / 8)
                    placed = replace(model, shares=owner, run_ahead=ahead, span=span)
                    found.append(Option(placed, seconds, 0, self._memory(costs, share, held)))
        return sorted(found, key=lambda option: option.seconds)
