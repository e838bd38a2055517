"""Which ranks run which stage of which sub-model, and which samples they take."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.process_groups import flags
from mindspeed_ext.process_groups.layout import Layout


class Stage(NamedTuple):
    model: str
    number: int


class Edge(NamedTuple):
    """Activations flow from `source` to `target`, and gradients back."""

    source: Stage
    target: Stage

    @property
    def is_boundary(self) -> bool:
        return self.source.model != self.target.model


@dataclass(frozen=True)
class Side:
    """The ranks at one end of an edge."""

    dp: int
    cp: int
    tp: int
    #: With TP varying fastest, then CP.
    ranks: tuple[int, ...]

    def rank(self, dp: int, cp: int, tp: int) -> int:
        return self.ranks[(dp * self.cp + cp) * self.tp + tp]

    def place(self, rank: int) -> tuple[int, int, int]:
        """The DP, CP and TP index of `rank`."""
        rest, tp = divmod(self.ranks.index(rank), self.tp)
        return *divmod(rest, self.cp), tp

    def replica_set(self, index: int, replica_sets: int) -> "Side":
        size = len(self.ranks) // replica_sets
        ranks = self.ranks[index * size : (index + 1) * size]
        return Side(self.dp // replica_sets, self.cp, self.tp, ranks)


@dataclass(frozen=True)
class Placement:
    config: Config
    layouts: dict[str, Layout]

    @classmethod
    def of(
        cls,
        config: Config,
        world_size: int,
        values: dict[str, Any],
        layout_from: Callable[[dict[str, Any], int], Any] = flags.layout_from,
    ) -> "Placement":
        """`values` holds the job's flags, or the arguments of Megatron's initializer."""
        config.check_world(world_size)
        layouts = {}
        for model in config.models:
            own = values | model.args | model.degrees | {"rank_offset": config.ranks(model).start}
            with model.blamed():
                layouts[model.name] = layout_from(own, model.world_size)
        return cls(config, layouts)

    def coordinate(self, name: str, rank: int, axis: str) -> int:
        return self.layouts[name].dense.coordinate(rank, axis)

    def stage_of(self, rank: int, name: str) -> Stage:
        return Stage(name, self.coordinate(name, rank, "pp"))

    def last_stage(self, name: str) -> Stage:
        return Stage(name, self.layouts[name].pp - 1)

    @cached_property
    def edges(self) -> list[Edge]:
        """Each one comes after all those that lead to its source."""
        edges = []
        for model in self.config.models:
            stages = [Stage(model.name, n) for n in range(self.layouts[model.name].pp)]
            edges += [Edge(self.last_stage(name), stages[0]) for name in model.inputs]
            edges += map(Edge, stages, stages[1:])
        return edges

    @cached_property
    def stages(self) -> list[Stage]:
        """Each one comes after all those that feed it."""
        return [Stage(name, n) for name, layout in self.layouts.items() for n in range(layout.pp)]

    def side(self, stage: Stage) -> Side:
        layout = self.layouts[stage.model]
        where = layout.dense.coordinate
        ranks = [rank for rank in layout.ranks if where(rank, "pp") == stage.number]
        ranks.sort(key=lambda rank: [where(rank, axis) for axis in ("dp", "cp", "tp")])
        return Side(layout.dp, layout.cp, layout.tp, tuple(ranks))

    def sides(self, edge: Edge, rank: int, turns: Iterable[tuple[int, int]]) -> tuple[Side, Side]:
        """Both ends as `rank` sees them, given the (replica set, span) whose turn it is at each.

        Inside a sub-model, it has only its one neighbour.
        """
        ends = zip(edge, turns, strict=True)
        source, target = (self.side(stage).replica_set(*turn) for stage, turn in ends)
        if edge.is_boundary:
            return source, target
        place = (source if rank in source.ranks else target).place(rank)
        return Side(1, 1, 1, (source.rank(*place),)), Side(1, 1, 1, (target.rank(*place),))
