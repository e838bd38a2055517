"""What each pipeline stage of a sub-model costs one of its ranks, under the sub-model's layout."""

from dataclasses import dataclass
from typing import Any

from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.dist_train.costs import Cost, Machine

FIRST, LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
_GRADIENT_BYTES = 4


@dataclass(frozen=True)
class StageCost:
    """Seconds and bytes. Times include the collectives of TP and EP, which nothing hides."""

    #: For a unit.
    forward: float
    backward: float
    #: For a forward and a backward pass that have any units.
    overhead: float
    #: Of a unit: what waits for the backward pass, and what is needed only during a pass.
    kept: float
    passing: float
    #: Of a unit, to the next stage or sub-model.
    sent: float
    #: Weights, gradients and optimizer state.
    resident: float
    #: At the end of a step: reducing gradients; then the update, and gathering weights.
    reduce: float
    update: float


def replicas(model: SubModel) -> int:
    return model.world_size // (width(model) * model.pipeline_model_parallel_size)


def width(model: SubModel) -> int:
    """The ranks of one stage of one replica."""
    return model.tensor_model_parallel_size * model.context_parallel_size


def layers_by_stage(model: SubModel, layers: int) -> list[int]:
    stages = model.pipeline_model_parallel_size
    first, last = (
        [n] if (n := model.args.get(key)) and stages > 1 else [] for key in (FIRST, LAST)
    )
    between, rest = stages - len(first + last), layers - sum(first + last)
    if rest < between or (rest % between if between else rest):
        raise model.error(f"its {layers} layers cannot be divided among {stages} stages")
    return first + [rest // max(between, 1)] * between + last


def split(cost: Cost, stages: int) -> dict[str, int] | None:
    """The arguments under which the slowest stage is fastest; None if no split exists."""
    layers, head = cost.layers, cost.layers * cost.head / (1 - cost.head)
    if stages == 1:
        return {}
    ways = []
    for middle in {layers // stages, -(-layers // stages)} if stages > 2 else {0}:
        ends = layers - middle * (stages - 2)
        for last in {max(int((ends - head) / 2) + more, 1) for more in (0, 1)} | {ends // 2}:
            if 0 < last < ends and (middle or stages == 2):
                even = ends == 2 * last and middle in (0, last)
                ways.append((max(middle, ends - last, last + head), not even, ends - last, last))
    if not ways:
        return None
    _, uneven, first, last = min(ways)
    return {FIRST: first, LAST: last} if uneven else {}


def stage_costs(model: SubModel, cost: Cost, machine: Machine) -> list[StageCost]:
    layers = layers_by_stage(model, cost.layers)
    keys = [(count, at == 0, at == len(layers) - 1) for at, count in enumerate(layers)]
    distinct = {key: stage_cost(model, cost, machine, *key) for key in set(keys)}
    return [distinct[key] for key in keys]


def stage_cost(
    model: SubModel, cost: Cost, machine: Machine, layers: int, first: bool, last: bool
) -> StageCost:
    ranks, part = width(model), layers / cost.layers
    body, head = part * (1 - cost.head) / ranks, cost.head * last / ranks
    talking = layers * _collectives(model, cost, machine)
    layer, logits = cost.activations / cost.layers / ranks, cost.logits * last / ranks
    backward, kept, passing = cost.backward * (body + head) + talking, layers * layer, logits
    if model.forward_only:
        backward, kept, passing, logits = 0, 0, layer + logits, 0
    elif model.args.get("recompute_granularity") == "full":
        backward += cost.forward * body + talking
        kept, passing = layers * cost.hidden / ranks, layer + logits
    return StageCost(
        forward=cost.forward * (body + head) + talking,
        backward=backward,
        overhead=cost.overhead * part,
        kept=kept + logits,
        passing=passing,
        sent=cost.output if last else cost.hidden / ranks,
        **_state(model, cost, machine, part, first + last),
    )


def _collectives(model: SubModel, cost: Cost, machine: Machine) -> float:
    """Of one layer, one unit and one pass."""
    tp, ep = model.tensor_model_parallel_size, model.expert_model_parallel_size
    size = cost.hidden / model.context_parallel_size
    routed = size * cost.routed / tp
    return 4 * machine.gather(size, tp, tp) + 2 * machine.gather(routed, ep, tp * ep)


def _state(model: SubModel, cost: Cost, machine: Machine, part: float, ends: int) -> dict[str, Any]:
    tp, ep = model.tensor_model_parallel_size, model.expert_model_parallel_size
    reach = model.world_size // model.pipeline_model_parallel_size
    dense = max(cost.parameters - 2 * cost.embedding - cost.experts, 0) * part
    held = (dense + ends * cost.embedding) / tp, cost.experts * part / (tp * ep)
    resident = reduce = update = 0.0
    for count, copies in zip(held, (reach // tp, reach // (tp * ep)), strict=True):
        resident += count * machine.width
        if model.forward_only or not count:
            continue
        shards = copies if machine.sharded_optimizer else 1
        moments = 8 if machine.width == 4 else 12  # with a master copy
        resident += count * (_GRADIENT_BYTES + moments / shards)
        scatter = machine.gather(count * _GRADIENT_BYTES, copies, reach)
        reduce += scatter * (1 if machine.sharded_optimizer else 2)
        update += cost.update * count / max(cost.parameters, count) / shards
        update += machine.gather(count * machine.width, shards, reach)
    return {"resident": resident, "reduce": reduce, "update": update}
