"""The flags that decide a layout, for training and for `mindspeed-ext plan`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from mindspeed_ext.process_groups import schemes
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.layout import DEFAULT_ORDER, Layout
from mindspeed_ext.tensor_parallel_2d import checks

#: Layout's fields, by the name that Megatron's flags and its initializer give them.
SIZES = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "expert_tp",
    "num_distributed_optimizer_instances": "optimizer_instances",
    "expert_num_distributed_optimizer_instances": "expert_optimizer_instances",
}
#: Megatron's settings that add an axis that Layout lacks, each with the largest size that does not.
OTHER_AXES = {
    "encoder_pipeline_model_parallel_size": 0,
    "gtp_remat_size": 1,
    "expert_gtp_remat_size": 1,
    "gtp_remat_num_sequence_shards": 1,
}
#: Flags that add one when they exceed TP, and expert TP.
WEIGHT_SHARDS = ("tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards")


def other_axes(values: Mapping[str, Any]) -> list[str]:
    """The settings among `values` that take a job's ranks beyond what Layout describes."""
    tp = values.get("tensor_model_parallel_size") or 1
    sizes = tp, values.get("expert_tensor_parallel_size") or tp
    limits = OTHER_AXES | dict(zip(WEIGHT_SHARDS, sizes, strict=True))
    return [name for name, limit in limits.items() if values.get(name) and values[name] > limit]


def layout_from(values: dict[str, Any], world_size: int) -> Layout:
    """The layout that Megatron's flags, or its initializer's arguments, ask for."""
    sizes = {field: values[name] for name, field in SIZES.items() if values.get(name) is not None}
    by_flag = "tp-cp-ep-pp-dp" if values.get("use_tp_pp_dp_mapping") else DEFAULT_ORDER
    tensor = schemes.TensorScheme.of(values)
    if values.get("dist_train") and sizes.get("tp", 1) == 1:
        tensor = schemes.TensorScheme()  # the flags are for the sub-models that have TP
    return Layout(
        world_size,
        order=values.get("order") or by_flag,
        expert_order=values.get("expert_parallel_order"),
        cp_levels=tuple(values.get("hierarchical_context_parallel_sizes") or ()),
        rank_offset=values.get("rank_offset") or 0,
        context=schemes.ContextScheme.of(values),
        tensor=tensor,
        **sizes,
    )


def check_job(layout: Layout, args: Namespace, own: bool = True) -> None:
    """Refuse the job's sizes where `layout` does not divide them.

    own: whether `args` describes the model on `layout`, and not another sub-model.
    """
    arg = vars(args).get
    if own:
        _check_shapes(layout, args)
    if heads := arg("num_attention_heads"):
        require_divisible("--num-attention-heads", heads, {"TP": layout.tp})
        _check_ulysses(layout, heads)
    if experts := arg("num_experts"):
        require_divisible("--num-experts", experts, {"EP": layout.ep})


def _check_ulysses(layout: Layout, heads: int) -> None:
    cut = {"--tp-x": layout.tensor.xy[0]} if layout.tensor.xy else {"TP": layout.tp}
    for kind in sorted(layout.context.kinds):
        degree = layout.context.degree(kind, layout.attention_cp, layout.cp_levels)
        require_divisible("--num-attention-heads", heads, cut | {"Ulysses degree": degree})


def _check_shapes(layout: Layout, args: Namespace) -> None:
    arg = vars(args).get
    checks.check_widths(layout, arg)
    if length := arg("seq_length"):
        checks.check_rows(layout, "--seq-length", length)
        checks.check_chunks(layout, "--seq-length", length)


def notes(layout: Layout) -> list[str]:
    """A line on the flags that have no effect on `layout`."""
    size, kinds = layout.attention_cp, " and ".join(sorted(layout.context.kinds))
    idle = layout.context.idle_flags(size)
    where = "at CP 1" if size == 1 else f"on {kinds} attention"
    return [f"No effect {where}: {', '.join(idle)}."] if idle else []
