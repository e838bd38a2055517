"""The smallest model of a job's kind that its layout can hold."""

import math
from typing import Any

import torch

from mindspeed_ext.parity import Job
from mindspeed_ext.patches import changes, release
from mindspeed_ext.process_groups import flags as layout_flags
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.utils.flags import as_list, flag
from mindspeed_ext.verify.flags import CARRIED, ENDS, PACKING, Values

_INSTANCES = "num_distributed_optimizer_instances"
_BALANCING = "moe_router_load_balancing_type"


def job_fields(values: Values, layouts: list[Layout]) -> Values:
    """The fields of a `parity.Job` that all of `layouts` can run, without their own degrees."""
    job: Values = {
        part: {name: values[name] for name in names if values[name] is not None}
        for part, names in CARRIED.items()
    }
    # A multiple of every number of ranks that share a head, a sequence or a matrix.
    unit = math.lcm(*(n for layout in layouts for n in (layout.tp * layout.cp, layout.etp)))
    job["model"] |= _dense(values, unit, layouts[-1].tp) | _experts(values, unit, layouts[-1].ep)
    job["model"] |= _balancing(values, layouts[-1].dp, one_model=len(layouts) == 1)
    job["model"]["num_layers"] = max(2, _depth(values) * math.lcm(*(at.pp for at in layouts)))
    if values["use_rotary_position_embeddings"]:
        job["gpt"]["position_embedding_type"] = "rope"
    job["gpt"]["share_embeddings_and_output_weights"] = not values[
        "untie_embeddings_and_output_weights"
    ]
    if values["recompute_activations"]:
        job["layout"]["recompute_granularity"] = "selective"
    if values["recompute_num_layers"]:
        job["layout"]["recompute_num_layers"] = 1
    if kinds := values["cp_comm_type"]:
        layers = job["model"]["num_layers"]
        job["layout"]["cp_comm_type"] = kinds[0] if len(kinds) == 1 else _cycle(kinds, layers)
    if values["overlap_grad_reduce"]:
        job["ddp"]["bucket_size"] = 4000  # several buckets, as in a real model
    return job | {
        "freeze": tuple(values["freeze"]),
        "order": layouts[-1].order,
        "microbatches": layouts[-1].dp * max(2, layouts[-1].pp),
        "seq_length": math.lcm(16, 2 * unit),
        "vocab_size": math.lcm(96, unit),
    }


def gpt_job_fields(values: Values) -> Values:
    """The fields of the `parity.Job` for one model on all ranks."""
    layout = layout_flags.layout_from(values, values["world_size"])
    job = job_fields(values, [layout])
    job["world_size"] = layout.world_size
    degrees = [name for name in layout_flags.SIZES if _INSTANCES not in name]
    for name in (*degrees, "hierarchical_context_parallel_sizes"):
        if values[name] is not None:
            job["layout"][name] = values[name]
    if layout.tp == 1:
        job["layout"] |= {"sequence_parallel": False, "distribute_saved_activations": False}
    if values[_INSTANCES]:
        job["ddp"][_INSTANCES] = values[_INSTANCES]
    if layout.pp > 1:
        layers, stages = _pipeline(values, layout.pp)
        job["model"]["num_layers"] = layers
        job["layout"] |= stages
        if isinstance(kinds := job["layout"].get("cp_comm_type"), list):
            job["layout"]["cp_comm_type"] = _cycle(kinds, layers)
    else:
        job["layout"] |= dict.fromkeys(ENDS, False)
    if values["mtp_num_layers"]:
        job["model"]["mtp_num_layers"] = min(2, values["mtp_num_layers"])
    if values["freeze_base_model_for_mtp"]:
        job["freeze"] += ("embedding", "decoder", "output_layer")
    if "global_aux_loss" in as_list(job["model"].get(_BALANCING)):
        job["concurrent"] = layout.dp
    if any(values[name] for name in PACKING):
        padded = bool(values["num_experts"]) and release.has(changes.ROUTER_PADDING_MASK)
        job |= {"documents": "packed", "padded": padded}
    elif values["reset_attention_mask"]:
        job["documents"] = "masked"
    if "documents" in job:  # each quarter of a sample must divide
        job["seq_length"] = math.lcm(job["seq_length"], 8 * layout.tp * layout.cp)
    return job | {"uneven": True}


def _balancing(values: Values, replicas: int, one_model: bool) -> Values:
    """The router's auxiliary losses, but for those that one process cannot repeat."""
    kinds, factors = as_list(values[_BALANCING]), as_list(values["moe_aux_loss_coeff"])
    repeatable = {"aux_loss", "seq_aux_loss"} | ({"global_aux_loss"} if one_model else set())
    if "global_aux_loss" in kinds and replicas > 1:
        repeatable.remove("aux_loss")  # one process joins the replicas' microbatches
    kept = {kind: x for kind, x in zip(kinds, factors, strict=False) if kind in repeatable}
    if not (values["num_experts"] and any(kept.values())):
        return {}
    fields = {_BALANCING: list(kept), "moe_aux_loss_coeff": list(kept.values())}
    return {name: x if len(kept) > 1 else x[0] for name, x in fields.items()}


def left_out(values: Values, job: Job) -> list[str]:
    """What the tiny job lacks of the flags that it usually follows."""
    kinds = set(as_list(values[_BALANCING])) - {"none", *as_list(job.model.get(_BALANCING))}
    if not any(as_list(values["moe_aux_loss_coeff"])):
        kinds -= {"aux_loss", "seq_aux_loss", "global_aux_loss"}
    unread = [] if job.documents else [*PACKING, "reset_attention_mask"]
    return [flag(name) for name in unread if values[name]] + [
        f"{flag(_BALANCING)}={kind}" for kind in sorted(kinds)
    ]


def _depth(values: Values) -> int:
    """Layers enough, in one stage, for each kind of context parallelism to have one."""
    return len(set(values["cp_comm_type"] or [None]))


def _cycle(kinds: list[str], layers: int) -> list[str]:
    distinct = list(dict.fromkeys(kinds))
    return [distinct[layer % len(distinct)] for layer in range(layers)]


def _squared_relu(x: torch.Tensor) -> torch.Tensor:
    return torch.relu(x).square()


def _dense(values: Values, unit: int, tp: int) -> Values:
    heads = max(4, 2 * unit)
    groups = values["num_query_groups"] or 1
    groups = groups if groups < tp else heads // 2  # fewer than TP take another path in Megatron
    activation: Any = torch.nn.functional.silu if values["swiglu"] else torch.nn.functional.gelu
    fields = {
        "hidden_size": math.lcm(32, unit),
        "ffn_hidden_size": math.lcm(48, unit),
        "num_attention_heads": heads,
        "num_query_groups": groups if values["group_query_attention"] else heads,
        "gated_linear_unit": bool(values["swiglu"]),
        "activation_func": _squared_relu if values["squared_relu"] else activation,
        "add_bias_linear": not values["disable_bias_linear"],
    }
    at_its_size = {
        "window_size": (5, 0),
        "window_attn_skip_freq": 2,
        "no_rope_freq": 2,
        "activation_func_clamp_value": 0.3,
    }
    return fields | {name: x for name, x in at_its_size.items() if values[name]}


def _experts(values: Values, unit: int, ep: int) -> Values:
    if not values["num_experts"]:
        return {}
    fields: Values = {
        "num_moe_experts": max(4, 2 * ep),
        "moe_router_topk": min(2, values["moe_router_topk"] or 2),
        "moe_layer_freq": 1 if values["moe_layer_freq"] in (None, "1", 1) else 2,
    }
    if values["moe_router_group_topk"]:
        fields |= {"moe_router_num_groups": 2, "moe_router_group_topk": 1}
    if values["moe_shared_expert_intermediate_size"]:
        fields["moe_shared_expert_intermediate_size"] = math.lcm(32, unit)
    return fields


def _pipeline(values: Values, pp: int) -> tuple[int, Values]:
    """The number of layers, and the fields that deal them out to the stages."""
    virtual = values["num_layers_per_virtual_pipeline_stage"] or (
        (values["num_virtual_stages_per_pipeline_rank"] or 1) > 1
    )
    chunks = 2 if virtual else 1
    fields: Values = {}
    if virtual:
        overlap = not values["no_overlap_p2p_communication"]
        fields = {"overlap_p2p_comm": overlap, "batch_p2p_comm": not overlap}
        fields["virtual_pipeline_model_parallel_size"] = chunks
    depth = chunks * _depth(values)
    short = [end for end in ("first", "last") if values[f"decoder_{end}_pipeline_num_layers"]]
    if short:
        fields |= {f"num_layers_in_{end}_pipeline_stage": depth for end in short}
        return depth * (2 * pp - len(short)), fields
    ends = sum(bool(values[name]) for name in ENDS)
    return (2 * depth * pp - ends if ends else depth * pp), fields


def describe(job: Job) -> str:
    model = job.model
    experts = f", {model['num_moe_experts']} experts" if "num_moe_experts" in model else ""
    kept = {
        "uneven loss masks": True,
        f"{job.documents} documents": job.documents,
        "auxiliary loss": _BALANCING in model,
        "z-loss": experts and model.get("moe_z_loss_coeff"),
        "multi-token prediction": model.get("mtp_num_layers"),
        f"frozen {' and '.join(job.freeze)}": job.freeze,
    }
    return (
        f"Training {model['num_layers']} layers of hidden size {model['hidden_size']}{experts} for "
        f"{job.steps} steps, in fp32, without dropout or token dropping.\n"
        f"With {', '.join(name for name, is_kept in kept.items() if is_kept)}."
    )
