"""Smaller degrees that keep as much of a layout's structure as fits a few ranks."""

import itertools
from collections.abc import Iterator
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups import flags
from mindspeed_ext.verify.flags import Values

MOST_RANKS = 16
_LEVELS = "hierarchical_context_parallel_sizes"
#: Each setting that is a number of ranks, and the setting or axis that it must divide.
_PARTS = {
    "num_distributed_optimizer_instances": "dp_cp",
    "ulysses_degree_in_cp": "cp",
    "cp_window_size": "ring",
    "tp_x": "tp",
    "tp_y": "tp",
    "nd1_dim1_size": "tp",
    "nd2_dim1_size": "tp",
}
DEGREES = tuple(dict.fromkeys([*flags.SIZES, *_PARTS, _LEVELS]))


def shrink(values: Values, most: int = MOST_RANKS, always: bool = False) -> Values:
    """`values`, which hold a `world_size`, with degrees that fit `most` ranks.

    First as many axes as possible stay above 1, then expert TP stays below, at or above TP, then
    a pipeline keeps a middle stage. Of such layouts, the one with the fewest ranks wins.
    A layout that fits already stays, unless `always`.
    """
    if values["world_size"] <= most and not always:
        return values
    wanted = _traits(values)

    def loss(candidate: Values) -> tuple[Any, ...]:
        pairs = zip(_traits(candidate), wanted, strict=True)
        lost = [sum(a != b for a, b in zip(*pair, strict=True)) for pair in pairs]
        return *lost, candidate["world_size"]

    for candidate in sorted(_candidates(values, most), key=loss):
        try:
            flags.layout_from(candidate, candidate["world_size"])
        except ConfigError:
            continue
        if 0 < (values.get("num_query_groups") or 0) < _axes(values)["tp"]:
            candidate["num_query_groups"] = 1
        return candidate
    raise ConfigError(f"no layout of this kind fits {most} ranks.")


def changes(before: Values, after: Values) -> list[str]:
    """What shrinking did, in words."""
    before, after = ({**values, "DP": int(_axes(values)["dp"])} for values in (before, after))
    return [
        f"{name.replace('_', '-')} {before[name]} -> {after[name]}"
        for name in ("world_size", "DP", *DEGREES)
        if before.get(name) != after.get(name)
    ]


def _axes(values: Values) -> dict[str, float]:
    """The size of every axis: a fraction, where the degrees do not divide."""
    size = {name: values.get(name) or 1 for name in DEGREES}
    axes = {axis: size[name] for name, axis in flags.SIZES.items()}
    axes["expert_tp"] = values.get("expert_tensor_parallel_size") or axes["tp"]
    stage = values["world_size"] / axes["pp"]
    axes["dp_cp"] = stage / axes["tp"]
    axes["dp"] = axes["dp_cp"] / axes["cp"]
    axes["edp"] = stage / axes["expert_tp"] / axes["ep"]
    axes["ring"] = axes["cp"] / size["ulysses_degree_in_cp"]
    for name, whole in _PARTS.items():
        axes |= {name: size[name], f"{whole} / {name}": axes[whole] / size[name]}
    return axes | {f"level {n}": level for n, level in enumerate(values.get(_LEVELS) or ())}


def _traits(values: Values) -> tuple[list[Any], ...]:
    """What a smaller layout should share with this one, the most important first."""
    axes = _axes(values)
    return (
        [axes[axis] > 1 for axis in ("tp", "pp", "cp", "ep")],
        [size > 1 for size in axes.values()],
        [axes["expert_tp"] < axes["tp"], axes["expert_tp"] > axes["tp"]],
        [axes["pp"] > 2],
    )


def _candidates(values: Values, most: int) -> Iterator[Values]:
    def up_to(size: int) -> list[int]:
        return [n for n in (1, 2, 4, 8, 16) if n <= min(size, most)]

    choices: dict[str, Any] = {
        name: up_to(size) for name in DEGREES if isinstance(size := values.get(name), int) and size
    }
    if levels := values.get(_LEVELS):
        choices[_LEVELS] = [list(sizes) for sizes in itertools.product(*map(up_to, levels))]
    choices["world_size"] = up_to(values["world_size"])
    for sizes in _products(list(choices.items()), {}, most):
        yield values | sizes


def _products(choices: list[tuple[str, Any]], sizes: Values, most: int) -> Iterator[Values]:
    """Every combination, but those whose first choices already need more than `most` ranks."""
    if not choices:
        yield sizes
        return
    for size in choices[0][1]:
        more = sizes | {choices[0][0]: size}
        axes = _axes({"world_size": most} | more)
        if all(size >= 1 for size in axes.values()):
            yield from _products(choices[1:], more, most)
