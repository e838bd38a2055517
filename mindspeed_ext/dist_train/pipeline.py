"""Run one rank's actions: its transfers, and calls to whoever computes."""

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.boundary import Crossing, Receiver, Sender
from mindspeed_ext.dist_train.placement import Edge, Placement, Stage
from mindspeed_ext.dist_train.routes import Routes
from mindspeed_ext.dist_train.schedule import Action, Schedule
from mindspeed_ext.dist_train.wire import Wire, exchange
from mindspeed_ext.errors import ConfigError


class Work(Protocol):
    """One sub-model's computation on this rank. Its microbatches are numbered from 0."""

    #: Whether it splits its sequences over ranks.
    sharded: bool
    #: Whether it averages its gradients over its DP and CP ranks, or else sums them.
    averaged: bool

    def forward(self, number: int, inputs: dict[str, Any]) -> Any:
        """From inputs by the name of their sub-model, the output, or at the end the loss."""

    def backward(self, number: int, pairs: list[tuple[torch.Tensor, Any]]) -> None:
        """Takes outputs with their gradients. The loss comes with None."""


class Pipeline:
    def __init__(self, placement: Placement, rank: int, stage_groups: dict[str, Any]) -> None:
        """`stage_groups` carry the messages inside each sub-model; the world carries the rest."""
        self.placement, self.rank = placement, rank
        stages = [placement.stage_of(rank, name) for name in stage_groups]
        self.leaving = {s: [e for e in placement.edges if e.source == s] for s in stages}
        self.arriving = {s: [e for e in placement.edges if e.target == s] for s in stages}
        #: By edge, and whether this is its sending end.
        self.wires: dict[tuple[Edge, bool], Wire] = {}
        for edge in placement.edges:
            loop: deque[torch.Tensor] = deque()
            for sends in (end == edge.source for end in edge if end in stages):
                group = None if edge.is_boundary else stage_groups[edge.source.model]
                self.wires[edge, sends] = Wire(group, loop)
        self.end = functools.cache(self._end)
        self.plan = functools.lru_cache(8)(self._plan)

    def _plan(self, size: int, microbatches: int, training: bool) -> tuple[Schedule, list[Action]]:
        """The schedule for that main micro-batch size, and this rank's part of it."""
        batches = Batches.of(self.placement, size, "micro-batch size")
        batches.microbatches(microbatches * batches.samples, "the global batch size")
        schedule = Schedule(batches, microbatches, training)
        return schedule, schedule.of_rank(self.rank)

    def _end(self, edge: Edge, sends: bool, *turns: tuple[int, int]) -> Any:
        """This rank's Sender or Receiver between two (replica set, span); None out of turn."""
        sides = self.placement.sides(edge, self.rank, turns)
        if self.rank not in sides[not sends].ranks:
            return None
        ends = Routes(*sides), self.rank, self.wires[edge, sends]
        return Sender(*ends, edge.is_boundary) if sends else Receiver(*ends)

    def run(self, size: int, microbatches: int, training: bool, works: dict[str, Work]) -> None:
        schedule, actions = self.plan(size, microbatches, training)
        for (edge, sends), wire in self.wires.items():
            wire.in_flight = schedule.sends_in_flight(edge, backward=not sends)
        step = _Step(self, schedule, works)
        for backward, microbatch, at in actions:
            if isinstance(at, Edge):
                step.transfer(backward, microbatch, at)
            else:
                (step.backward if backward else step.forward)(microbatch, at)
        for wire in self.wires.values():
            wire.end_batch(keep=0)


class _Step:
    """What is under way during one run of the schedule."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, works: dict[str, Work]) -> None:
        self.pipeline, self.works, self.cuts = pipeline, works, schedule.batches.cuts
        self.trains = {name: schedule.trains(name) for name in self.cuts}
        #: By the edge that has yet to send it, or by the stage that has the loss.
        self.outputs: dict[tuple[Edge | Stage, int], Any] = {}
        self.sent: dict[tuple[Edge, int], Crossing] = {}
        self.received: dict[tuple[Edge, int], Crossing] = {}

    def _end(self, edge: Edge, sends: bool, microbatch: int) -> Any:
        if (edge, sends) not in self.pipeline.wires:
            return None
        source, target = self.cuts[edge.source.model].span, self.cuts[edge.target.model].span
        turns = (microbatch % source, source), (microbatch % target, target)
        return self.pipeline.end(edge, sends, *turns)

    def transfer(self, backward: bool, microbatch: int, edge: Edge) -> None:
        giver, taker = (self._end(edge, sends, microbatch) for sends in (not backward, backward))
        give, take = (self._return, self._await) if backward else (self._send, self._receive)
        sides = [(end, side(end, edge, microbatch)) for end, side in ((giver, give), (taker, take))]
        try:
            exchange([(end.wire, phases) for end, phases in sides if end])
        except ConfigError as error:
            between = f"from '{edge.source.model}' to '{edge.target.model}'"
            raise ConfigError(f"microbatch {microbatch}, {between}: {error}") from None
        if giver:
            giver.wire.end_batch()

    def _send(self, end: Sender, edge: Edge, microbatch: int) -> Iterator[None]:
        name, output = edge.source.model, self.outputs.pop((edge, microbatch))
        returns, sharded = self.trains[name], self.works[name].sharded
        sent = yield from end.sending(output, self.cuts[name].share, returns, sharded)
        if returns:
            self.sent[edge, microbatch] = sent

    def _receive(self, end: Receiver, edge: Edge, microbatch: int) -> Iterator[None]:
        share = self.cuts[edge.target.model].share
        self.received[edge, microbatch] = yield from end.expecting(share)

    def _return(self, end: Receiver, edge: Edge, microbatch: int) -> Iterator[None]:
        end.post_gradients(self.received.pop((edge, microbatch)))
        yield

    def _await(self, end: Sender, edge: Edge, microbatch: int) -> Iterator[None]:
        end.expect_gradients(self.sent[edge, microbatch])
        yield

    def forward(self, microbatch: int, stage: Stage) -> None:
        inputs, name = {}, stage.model
        for edge in self.pipeline.arriving[stage]:
            kept = self.trains[edge.source.model]
            received = self.received.__getitem__ if kept else self.received.pop
            end = self._end(edge, False, microbatch)
            inputs[edge.source.model] = end.value(received((edge, microbatch)))
        output = self.works[name].forward(microbatch // self.cuts[name].span, inputs)
        for edge in self.pipeline.leaving[stage]:
            self.outputs[edge, microbatch] = output
        if self.trains[name] and not self.pipeline.leaving[stage]:
            self.outputs[stage, microbatch] = output

    def backward(self, microbatch: int, stage: Stage) -> None:
        work, edges = self.works[stage.model], self.pipeline.leaving[stage]
        pairs: list[Any] = [] if edges else [(self.outputs.pop((stage, microbatch)), None)]
        for edge in edges:
            source, target = (self.pipeline.placement.layouts[end.model] for end in edge)
            # The loss counts on being averaged over its own replicas, not over ours.
            scale = source.dp * source.cp / (target.dp * target.cp) if work.averaged else 1
            end = self._end(edge, True, microbatch)
            pairs += end.gradients(self.sent.pop((edge, microbatch)), scale)
        work.backward(microbatch // self.cuts[stage.model].span, pairs)
