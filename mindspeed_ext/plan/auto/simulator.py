"""Walk through the actions of a `Schedule` with a clock for each rank, as `pipeline` does."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from mindspeed_ext.dist_train.costs import Machine
from mindspeed_ext.dist_train.placement import Edge, Stage
from mindspeed_ext.dist_train.schedule import Schedule
from mindspeed_ext.plan.auto.stages import StageCost

Array = Any


@dataclass(frozen=True)
class Demand:
    """One stage's part of one step. Arrays go by the job's microbatch, and by replica."""

    forward: Array
    backward: Array
    kept: Array
    passing: Array
    sent: Array
    resident: float
    reduce: float
    update: float

    @classmethod
    def of(cls, cost: StageCost, units: Array, frozen: bool) -> "Demand":
        overhead = (units > 0) * cost.overhead / 3
        return cls(
            units * cost.forward + overhead,
            units * cost.backward + overhead * (0 if frozen else 2),
            units * cost.kept,
            units * cost.passing,
            units * cost.sent,
            cost.resident,
            cost.reduce,
            cost.update,
        )

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


class Span(NamedTuple):
    """Something that consecutive ranks did; `start` and `end` have one time for every `width`."""

    name: str
    kind: str
    microbatch: int | None
    rank: int
    width: int
    start: Array
    end: Array


class _ReplicaSet(NamedTuple):
    """Views of the ranks of one stage of some replicas, with a row for each replica."""

    clock: Array
    held: Array
    peak: Array
    rank: int

    def now(self) -> Array:
        return self.clock.max(1)

    def wait(self, until: Array) -> None:
        np.maximum(self.clock, until[:, None], out=self.clock)


class Simulator:
    """Ranks lie in Megatron's default order, so that each replica set's are consecutive."""

    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self.schedule, self.machine, self.placement = schedule, machine, schedule.batches.placement
        config = self.placement.config
        self.clock, self.held, self.peak = np.zeros([3, config.ranks(config.last).stop])
        self.trained = np.zeros(len(self.clock), bool)
        self.replica_sets: dict[Stage, list[_ReplicaSet]] = {}
        self.whole: dict[Stage, _ReplicaSet] = {}
        for stage in self.placement.stages:
            span = schedule.batches.cuts[stage.model].span
            self.replica_sets[stage] = [
                self._replica_set(stage, index, span) for index in range(span)
            ]
            self.whole[stage] = replica_set = self._replica_set(stage, 0, 1)
            self.trained[replica_set.rank : replica_set.rank + replica_set.clock.size] |= (
                schedule.trains(stage.model)
            )
        if not self.trained.any():
            self.trained[:] = True
        self.bandwidth = {edge: self._bandwidth(edge) for edge in self.placement.edges}
        self.in_flight = {
            (edge, back): schedule.sends_in_flight(edge, back)
            for edge in self.placement.edges
            for back in (False, True)
        }
        #: Of the latest step.
        self.spans: list[Span] = []
        self._ready: dict[tuple[Stage, bool, int], Array] = {}
        self._inputs: dict[tuple[Stage, int], Array] = {}
        self._sending: dict[Any, deque[tuple[_ReplicaSet, Array]]] = defaultdict(deque)

    def _replica_set(self, stage: Stage, index: int, span: int) -> _ReplicaSet:
        layout = self.placement.layouts[stage.model]
        size = layout.world_size // layout.pp // span
        first = layout.rank_offset + (stage.number * span + index) * size
        views = (a[first : first + size] for a in (self.clock, self.held, self.peak))
        clock, held, peak = (view.reshape(layout.dp // span, -1) for view in views)
        return _ReplicaSet(clock, held, peak, first)

    def _bandwidth(self, edge: Edge) -> float:
        source, target = (self.whole[stage] for stage in edge)
        last = (
            max(replica_set.rank + replica_set.clock.size for replica_set in (source, target)) - 1
        )
        nodes = {at // self.machine.devices_per_node for at in (source.rank, target.rank, last)}
        return self.machine.node_bandwidth if len(nodes) == 1 else self.machine.network_bandwidth

    def step(self, demands: Mapping[Stage, Demand]) -> float:
        """Run one more step. Returns the time at which the ranks that train have finished it."""
        self.spans, self.held[:] = [], 0
        for stage, replica_set in self.whole.items():
            replica_set.held[:] += demands[stage].resident
        for backward, microbatch, at in self.schedule.actions:
            if isinstance(at, Edge):
                self._transfer(backward, microbatch, at, demands[at.source].sent[microbatch])
            else:
                self._compute(backward, microbatch, at, demands[at])
        for sending in self._sending.values():
            while sending:
                _ReplicaSet.wait(*sending.popleft())
        self._close(demands, "reduce")
        self.clock[self.trained] = self.clock[self.trained].max()  # the gradient norm
        self._close(demands, "update")
        return float(self.clock[self.trained].max())

    def _turn(self, stage: Stage, microbatch: int) -> _ReplicaSet:
        replica_sets = self.replica_sets[stage]
        return replica_sets[microbatch % len(replica_sets)]

    def _compute(self, backward: bool, microbatch: int, stage: Stage, demand: Demand) -> None:
        replica_set, kept = self._turn(stage, microbatch), demand.kept[microbatch]
        start = np.maximum(replica_set.now(), self._ready.pop((stage, backward, microbatch), 0))
        end = start + (demand.backward if backward else demand.forward)[microbatch]
        experts = self.placement.layouts[stage.model].ep
        if experts > 1 and len(end) % experts == 0:
            end = _spread(_spread(end, len(end) // experts), len(end))
        replica_set.clock[:] = end[:, None]
        if not backward:
            replica_set.held[:] += kept[:, None]
        np.maximum(
            replica_set.peak,
            replica_set.held + demand.passing[microbatch][:, None],
            out=replica_set.peak,
        )
        if backward or not self.schedule.trains(stage.model):
            replica_set.held[:] -= (kept + self._inputs.pop((stage, microbatch), 0))[:, None]
        kind = "backward" if backward else "forward"
        width = replica_set.clock.shape[1]
        self.spans.append(Span(stage.model, kind, microbatch, replica_set.rank, width, start, end))

    def _transfer(self, backward: bool, microbatch: int, edge: Edge, sent: Array) -> None:
        """A receiver of activations waits for their header. The data moves once both ends ask."""
        stage = edge[not backward]
        giver, taker = self._turn(edge[backward], microbatch), self._turn(stage, microbatch)
        given, asked = giver.now(), taker.now()
        posted, size = _spread(given, len(asked)), _shared_out(sent, len(asked))
        arrival = np.maximum(posted, asked) + (size / self.bandwidth[edge] + self.machine.latency)
        key = stage, backward, microbatch
        self._ready[key] = np.maximum(self._ready.get(key, 0), arrival)
        if not backward:
            taker.wait(posted)
            taker.held[:] += size[:, None]
            self._inputs[stage, microbatch] = self._inputs.get((stage, microbatch), 0) + size
        sending = self._sending[edge, backward, giver.rank]
        sending.append((giver, _spread(arrival, len(given))))
        if len(sending) > self.in_flight[edge, backward]:
            _ReplicaSet.wait(*sending.popleft())

    def _close(self, demands: Mapping[Stage, Demand], kind: str) -> None:
        for stage, replica_set in reversed(self.whole.items()):
            if self.schedule.trains(stage.model):
                start = replica_set.clock.max(keepdims=True)[0]
                replica_set.clock[:] = end = start + getattr(demands[stage], kind)
                self.spans.append(
                    Span(
                        stage.model,
                        kind,
                        None,
                        replica_set.rank,
                        replica_set.clock.size,
                        start,
                        end,
                    )
                )


def _spread(times: Array, count: int) -> Array:
    """For each of `count` replicas, the latest time among those that have samples of its."""
    return times if len(times) == count else _pieces(times, count).max(1)


def _shared_out(sizes: Array, count: int) -> Array:
    if len(sizes) == count:
        return sizes
    pieces = _pieces(sizes, count)
    return pieces.sum(1) * (len(sizes) / pieces.size)


def _pieces(values: Array, count: int) -> Array:
    return values.repeat(count // int(np.gcd(count, len(values)))).reshape(count, -1)
