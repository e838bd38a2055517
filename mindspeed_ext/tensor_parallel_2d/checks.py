"""The sizes that 2D TP and nd-matmul cannot shard. Like `plan`, this runs without torch."""

from collections.abc import Callable
from typing import Any

from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.utils.flags import flag

Setting = Callable[[str], Any]


def check_widths(layout: Layout, setting: Setting) -> None:
    """Refuse a model whose widths cannot be cut. Those that are not given are passed over."""
    cuts: list[tuple[str, dict[str, int]]] = []
    if layout.tensor.xy or layout.tensor.nd:
        cuts += [(name, {"TP": layout.tp}) for name in ("hidden_size", "ffn_hidden_size")]
    if layout.tensor.xy and setting("group_query_attention") is not False:
        cuts.append(("num_query_groups", {"--tp-x": layout.tensor.xy[0]}))
        if width := 2 * (setting("num_query_groups") or 0) * (setting("kv_channels") or 0):
            require_divisible("the width of keys and values", width, {"TP": layout.tp})
    for name, factors in cuts:
        if size := setting(name):
            require_divisible(flag(name), size, factors)


def _cp(layout: Layout) -> dict[str, int]:
    return {"CP": layout.cp} if layout.cp > 1 else {}


def check_rows(layout: Layout, name: str, length: int) -> None:
    """Refuse a whole sequence of `length` tokens that the matmuls cannot share."""
    tensor = layout.tensor
    cuts = {"--tp-x": tensor.xy[0]} if tensor.xy else {}
    for number, size in enumerate(tensor.nd or (), 1):
        label = f"--nd{number}-dim1-size"
        cuts |= {label: size, f"(TP / {label})": layout.tp // size}
    for label, size in cuts.items():
        require_divisible(name, length, _cp(layout) | {label: size})


def check_chunks(layout: Layout, name: str, length: int) -> None:
    """Refuse one that attention cannot share."""
    if layout.attention_cp > 1:
        y = {"--tp-y": layout.tensor.y} if layout.tensor.xy else {}
        require_divisible(name, length, {"chunks per rank": 2} | _cp(layout) | y)
