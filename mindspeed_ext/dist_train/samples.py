"""Which samples of a global batch this replica takes."""

from collections.abc import Collection, Mapping, Sequence
from math import inf
from typing import Any

from mindspeed_ext.dist_train import balance, costs, state
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.errors import ConfigError


def get_samples(
    global_batch_size: int,
    size: int,
    costs: Sequence[float | Mapping[str, float]] | None = None,
    keep_whole: Collection[str] | None = None,
) -> list[list[int]]:
    """The microbatches of this replica of the sub-model in use, as positions in the global batch.

    size: the main micro-batch size.
    costs: for each sample, the first sub-model's work, or each one's by name. All ranks give the
        same. With them, the batch is balanced.
    keep_whole: the sub-models whose microbatches keep their samples; by default, the last.
    """
    session, order = state.require_session(), list(range(global_batch_size))
    batches, name = Batches.of(session.placement, size, "micro-batch size"), session.model.name
    batches.microbatches(global_batch_size, "the global batch size")
    if costs is not None:
        if len(costs) != global_batch_size:
            raise ConfigError(f"got {len(costs)} costs for {global_batch_size} samples.")
        whole = [session.placement.config.last.name] if keep_whole is None else keep_whole
        order = ordered(batches, costs, whole)
    return batches.cuts[name].of(order, session.placement.coordinate(name, session.rank, "dp"))


def ordered(batches: Batches, given: Sequence[Any], whole: Collection[str]) -> list[int]:
    """The balanced order of a global batch, from the costs that a user gave."""
    config = batches.placement.config
    units = _by_name(config, given)
    weights = costs.weights([config.named(name) for name in units])
    work = {name: [weights[name] * n for n in counts] for name, counts in units.items()}
    return balance.order(batches, len(given), work, [config.named(name).name for name in whole])


def _by_name(config: Config, given: Sequence[Any]) -> dict[str, list[float]]:
    rows = [row if isinstance(row, Mapping) else {config.models[0].name: row} for row in given]
    names = sorted({name for row in rows for name in row}, key=str)
    return {name: [_as_cost(row.get(name, 0)) for row in rows] for name in names}


def _as_cost(cost: Any) -> float:
    try:
        if not isinstance(cost, str | bytes) and 0 <= float(cost) < inf:
            return float(cost)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"a sample's cost must be a finite number of at least 0, not {cost!r}.")
