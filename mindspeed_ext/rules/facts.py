"""What rules ask about, besides arguments. A fact is None where it is not known."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups import flags
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.rules.rule import Values

#: The packages that rules ask for. These count only on CUDA,
CUDA_PACKAGES = ("transformer_engine", "apex", "triton", "deep_ep")
#: and these on any device.
PACKAGES = ("einops", "nvidia_resiliency_ext")


class Site(NamedTuple):
    """Where the job runs."""

    release: str | None = None
    device: str | None = None
    #: The packages that cannot be used.
    lacks: frozenset[str] | None = None


def layout_of(values: Values) -> Layout | None:
    """A whole command line's layout. Sizes that give none are refused where it is built."""
    unsplit = {name: None for name in flags.SIZES if "optimizer_instances" in name}
    with suppress(ConfigError):
        if not flags.other_axes(values):
            return flags.layout_from({**values, **unsplit}, values["world_size"])
    return None


def derive(values: Values, site: Site, layout: Layout | None) -> dict[str, Any]:
    value, lacks = values.get, site.lacks
    local_layers = value("transformer_impl") == "local" or "transformer_engine" in (lacks or ())
    te_layers = lacks is not None and value("transformer_impl") is not None and not local_layers
    # Under --dist-train, the flags of 2D TP are for the sub-models that have TP.
    has_grid = not value("dist_train") or value("tensor_model_parallel_size") not in (None, 1)
    return site._asdict() | {
        "local_layers": local_layers,
        "te_layers": te_layers,
        "nvidia_adam": None if lacks is None else not {"transformer_engine", "apex"} <= lacks,
        "uses_2d": has_grid and value("tp_2d"),
        "uses_nd_matmul": has_grid and value("use_nd_matmul"),
        "other_axes": layout is None and bool(flags.other_axes(values)),
        "two_folders": ("save" in values or "load" in values) and not _has_one_folder(values),
        "remote_folder": "://" in str(value("save")),
        "layout": layout,
        "dp_cp_size": layout and layout.dp * layout.cp,
        "ep_size": layout and layout.ep,
        "moves_experts": layout and layout.moves_experts,
        "ep_inside_tp": layout and layout.ep_inside_tp,
        "has_checkpoints": bool(value("save") or value("load")),
    }


def _has_one_folder(values: Values) -> bool:
    save, load = values.get("save"), values.get("load")
    return bool(save and load) and os.path.realpath(str(save)) == os.path.realpath(str(load))
