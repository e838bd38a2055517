"""The flags of 2D TP and nd-matmul. `plan` reads them too, so this needs no torch."""

from argparse import ArgumentParser
from typing import Any

from mindspeed_ext.utils.flags import flag, given

#: The overlap flags of 2D TP. The first two pass shards round a ring of their own.
OVERLAPS = (
    "enable_overlap_ag_with_matmul",
    "enable_backward_overlap_ag_with_matmul",
    "enable_overlap_matmul_with_rs",
)
_SIZES = {
    "tp_x": "With --tp-2d: the parts that heads and the MLP's width are cut into.",
    "tp_y": "With --tp-2d: the parts that the hidden size is cut into.",
    "nd1_dim1_size": "With --use-nd-matmul: the parts that the first weight's output is cut into.",
    "nd2_dim1_size": "With --use-nd-matmul: the same for the second weight.",
}
_SWITCHES = {
    "tp_2d": "Cut every weight of the transformer layers both ways, on --tp-x by --tp-y ranks.",
    OVERLAPS[0]: "With --tp-2d: multiply each shard while the next one arrives, going forward.",
    OVERLAPS[1]: "With --tp-2d: the same going backward.",
    OVERLAPS[2]: "With --tp-2d: send each partial product while the next one is computed.",
    "use_nd_matmul": "Cut the MLP's two weights both ways, each on a grid of its own.",
}
DEFAULTS: dict[str, Any] = dict.fromkeys(_SIZES, 1) | dict.fromkeys(_SWITCHES, False)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("2D tensor parallelism").add_argument
    for name, text in _SWITCHES.items():
        add(flag(name), action="store_true", help=text)
    for name, text in _SIZES.items():
        add(flag(name), type=int, default=1, metavar="N", help=text)


def grid_name(values: dict[str, Any]) -> str:
    """How the flags in `values` cut weights among the TP ranks."""
    ours = DEFAULTS | given(values, DEFAULTS)
    if ours["tp_2d"]:
        return f"2D TP {ours['tp_x']} x {ours['tp_y']}"
    if ours["use_nd_matmul"]:
        return f"nd-matmul {ours['nd1_dim1_size']} and {ours['nd2_dim1_size']}"
    return "ordinary TP"
