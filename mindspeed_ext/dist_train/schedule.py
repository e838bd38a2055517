"""1F1B over the whole graph, as each stage's list of actions.

All stages follow one clock. A stage with `depth` stages after it runs microbatch m forward at
tick 2m - depth and backward at tick 2m + depth + 1. A transfer has one place in that time, just
after the tick that produced it, and both ends post it there. So all ranks post their messages in
one common order, and the earliest unfinished message always has both of its ends waiting for it.
"""

from typing import NamedTuple

from mindspeed_ext.dist_train.placement import Edge, Placement, Stage


class Action(NamedTuple):
    backward: bool
    microbatch: int
    #: None for the stage's own computation.
    edge: Edge | None = None


def actions(placement: Placement, stage: Stage, microbatches: int, training: bool) -> list[Action]:
    def tick(at: Stage, backward: bool, microbatch: int) -> int:
        depth = placement.depths[at]
        return 2 * microbatch + (depth + 1 if backward else -depth)

    def directions(at: Stage) -> tuple[bool, ...]:
        trains = training and not placement.config.named(at.model).forward_only
        return (False, True) if trains else (False,)

    edges = [(n, edge) for n, edge in enumerate(placement.edges) if stage in edge]
    timed: dict[tuple[int, ...], Action] = {}
    for microbatch in range(microbatches):
        for backward in directions(stage):
            timed[tick(stage, backward, microbatch), 0] = Action(backward, microbatch)
        for number, edge in edges:
            for backward in directions(edge.source):
                made = tick(edge.target if backward else edge.source, backward, microbatch)
                timed[made, 1, backward, number] = Action(backward, microbatch, edge)
    return [timed[time] for time in sorted(timed)]
