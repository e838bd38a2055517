"""One step, as one list of actions for all ranks. Training runs it, and the planner simulates it.

All stages follow one clock. The last runs microbatch m forward at tick 2m and backward at 2m + 1.
Any other goes forward a tick before its consumers and backward a tick after them, which is 1F1B.
One that shares ranks does so only a moment before and after, as nothing can run beside it there.
A transfer has one place in that time, just after the tick that produced it, and both ends post it
there. So all ranks post their messages in one common order, and the earliest unfinished message
always has both of its ends waiting for it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.dist_train.placement import Edge, Stage

#: A sender waits for a transfer to arrive once it has started this many later ones.
SENDS_IN_FLIGHT = 2


class Action(NamedTuple):
    backward: bool
    #: Of the job. At either end, the replica set whose turn it is does the action.
    microbatch: int
    #: A stage computes, and an edge transfers.
    at: Stage | Edge


@dataclass(frozen=True)
class Schedule:
    batches: Batches
    microbatches: int
    training: bool = True

    def trains(self, name: str) -> bool:
        return self.training and not self.batches.placement.config.named(name).forward_only

    def sends_in_flight(self, edge: Edge, backward: bool) -> int:
        """On ranks of its own, a frozen sub-model runs ahead by leaving its sends unfinished."""
        model = self.batches.placement.config.named(edge.source.model)
        if backward or not (model.forward_only or model.shares):
            return SENDS_IN_FLIGHT
        return model.ahead

    @cached_property
    def actions(self) -> list[Action]:
        """In the common order."""
        placement, ticks = self.batches.placement, self._ticks()
        timed: list[tuple[int, int, int, int, Action]] = []

        def add(at: Stage | Edge, owner: Stage, made_back: Stage, kind: int, number: int) -> None:
            for backward in (False, True) if self.trains(owner.model) else (False,):
                when = ticks[made_back if backward else owner][backward]
                timed.extend(
                    (tick, kind + backward, number, m, Action(backward, m, at))
                    for m, tick in enumerate(when)
                )

        for number, stage in enumerate(placement.stages):
            add(stage, stage, stage, 0, number)
        for number, edge in enumerate(placement.edges):
            add(edge, edge.source, edge.target, 2, number)
        return [entry[-1] for entry in sorted(timed)]

    def of_rank(self, rank: int) -> list[Action]:
        placement = self.batches.placement
        turns = {}
        for model in placement.config.local_models(rank):
            cut = self.batches.cuts[model.name]
            turn = placement.coordinate(model.name, rank, "dp") // cut.replica_set
            turns[placement.stage_of(rank, model.name)] = range(turn, self.microbatches, cut.span)
        return [
            action
            for action in self.actions
            for ends in [action.at if isinstance(action.at, Edge) else (action.at,)]
            if any(action.microbatch in turns.get(stage, ()) for stage in ends)
        ]

    def _ticks(self) -> dict[Stage, tuple[list[int], list[int]]]:
        """For each stage, when it runs each microbatch forward, and backward."""
        placement, every = self.batches.placement, range(self.microbatches)
        *others, last = placement.stages
        tick = 2 * len(placement.stages)  # in moments
        ticks = {last: ([2 * m * tick for m in every], [(2 * m + 1) * tick for m in every])}
        for stage in reversed(others):
            edges = [edge for edge in placement.edges if edge.source == stage]
            model = placement.config.named(stage.model)
            reach = [self._reach(model, m) if edges[0].is_boundary else (m, m) for m in every]
            after, gap = [ticks[edge.target] for edge in edges], 1 if model.shares else tick
            ticks[stage] = (
                [min(forward[first] for forward, _ in after) - gap for first, _ in reach],
                [max(backward[final] for _, backward in after) + gap for _, final in reach],
            )
        return ticks

    def _reach(self, model: SubModel, microbatch: int) -> tuple[int, int]:
        """The microbatch that this one's forward pass precedes, and that its backward follows.

        Replica sets with ranks of their own work in turns, each with a second microbatch under way.
        Those that hold up a pipeline, or exchange tokens, all work at once.
        """
        length, first = self.batches.cuts[model.name].span, microbatch
        if model.shares:
            length *= model.ahead
        if model.shares or model.expert_model_parallel_size > 1:
            first -= microbatch % length
        return first, min(first + length, self.microbatches) - 1
