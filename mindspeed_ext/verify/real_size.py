"""Refuse the job's own sizes, where the tiny model, which always divides, would hide them."""

from mindspeed_ext.process_groups import flags as layout_flags
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.utils.flags import flag
from mindspeed_ext.verify.flags import ENDS, Values


def check(values: Values) -> None:
    layout = layout_flags.layout_from(values, values["world_size"])
    tp, groups = {"TP": layout.tp}, values["num_query_groups"] or 1
    rules = {
        "num_query_groups": tp if values["group_query_attention"] and groups > layout.tp else {},
        "ffn_hidden_size": {} if values["num_experts"] else tp,
        "moe_ffn_hidden_size": {"expert TP": layout.etp},
        "seq_length": tp if values["sequence_parallel"] else {},
        "global_batch_size": {"micro-batch size": values["micro_batch_size"] or 1, "DP": layout.dp},
    }
    uneven = [f"decoder_{end}_pipeline_num_layers" for end in ("first", "last")]
    if not any(values[name] for name in (*uneven, *ENDS)):
        per_chunk = values["num_layers_per_virtual_pipeline_stage"]
        chunks = values["num_virtual_stages_per_pipeline_rank"]
        rules["num_layers"] = {"PP": layout.pp}
        if per_chunk or chunks:
            rules["num_layers"]["layers a chunk" if per_chunk else "chunks"] = per_chunk or chunks
    for name, factors in rules.items():
        if values[name] and factors:
            require_divisible(flag(name), values[name], factors)
