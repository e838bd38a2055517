"""Run one rank's actions: its transfers, and calls to whoever computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mindspeed_ext.dist_train import schedule
from mindspeed_ext.dist_train.boundary import Crossing, Receiver, Sender
from mindspeed_ext.dist_train.placement import Edge, Placement
from mindspeed_ext.dist_train.routes import Routes
from mindspeed_ext.dist_train.wire import Wire
from mindspeed_ext.errors import ConfigError


@dataclass(frozen=True)
class Step:
    """One call of the schedule."""

    microbatches: int
    #: This replica's micro-batch size.
    samples: int
    training: bool
    #: Whether the sub-model splits its sequences over ranks.
    sharded: bool
    #: Whether each sub-model averages its gradients over its DP and CP ranks, or else sums them.
    averaged: bool
    #: (microbatch, inputs by the name of their sub-model) -> the output, or at the end the loss.
    forward: Callable[[int, dict[str, Any]], Any]
    #: (microbatch, outputs with their gradients). The loss comes with None.
    backward: Callable[[int, list[tuple[torch.Tensor, Any]]], None]


class Pipeline:
    def __init__(self, placement: Placement, rank: int, stage_group: Any) -> None:
        """`stage_group` carries the messages inside the sub-model; the world carries the rest."""
        self.placement, self.stage = placement, placement.stage_of(rank)
        self.senders: dict[Edge, Sender] = {}
        self.receivers: dict[Edge, Receiver] = {}
        for edge in (edge for edge in placement.edges if self.stage in edge):
            routes = Routes(*placement.sides(edge, rank))
            wire = Wire(None if edge.is_boundary else stage_group)
            if edge.source == self.stage:
                self.senders[edge] = Sender(routes, rank, wire, edge.is_boundary)
            else:
                self.receivers[edge] = Receiver(routes, rank, wire)
        self._outputs: dict[int, Any] = {}
        self._crossings: dict[tuple[Edge, int], Crossing] = {}

    def run(self, step: Step) -> None:
        actions = schedule.actions(self.placement, self.stage, step.microbatches, step.training)
        returning = {action.edge for action in actions if action.backward}
        for backward, microbatch, edge in actions:
            if edge is None:
                (self._backward if backward else self._forward)(step, microbatch, returning)
                continue
            try:
                self._transfer(step, backward, microbatch, edge, edge in returning)
            except ConfigError as error:
                between = f"from '{edge.source.model}' to '{edge.target.model}'"
                raise ConfigError(f"microbatch {microbatch}, {between}: {error}") from None
        self._outputs.clear()
        for end in (*self.senders.values(), *self.receivers.values()):
            end.wire.end_batch(keep=0)

    def _transfer(self, step: Step, backward: bool, number: int, edge: Edge, returns: bool) -> None:
        key = edge, number
        if edge in self.receivers:
            if backward:
                self.receivers[edge].return_gradients(self._crossings.pop(key))
            else:
                self._crossings[key] = self.receivers[edge].expect(step.samples)
        elif backward:
            self.senders[edge].expect_gradients(self._crossings[key])
        else:
            output = self._outputs[number]
            sent = self.senders[edge].send(output, step.samples, returns, step.sharded)
            if returns:
                self._crossings[key] = sent

    def _forward(self, step: Step, microbatch: int, returning: set[Edge | None]) -> None:
        self._outputs.clear()  # sent by now, or at the last stage differentiated
        inputs = {}
        for edge, receiver in self.receivers.items():
            take = self._crossings.__getitem__ if edge in returning else self._crossings.pop
            inputs[edge.source.model] = receiver.value(take((edge, microbatch)))
        self._outputs[microbatch] = step.forward(microbatch, inputs)

    def _backward(self, step: Step, microbatch: int, returning: set[Edge | None]) -> None:
        pairs: list[Any] = [] if self.senders else [(self._outputs[microbatch], None)]
        for edge, sender in self.senders.items():
            source, target = sender.routes.source, sender.routes.target
            # The loss counts on being averaged over its own replicas, not over ours.
            scale = source.dp * source.cp / (target.dp * target.cp) if step.averaged else 1
            pairs += sender.gradients(self._crossings.pop((edge, microbatch)), scale)
        step.backward(microbatch, pairs)
