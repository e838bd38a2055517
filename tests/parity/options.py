"""Named model options and layouts, and the job that has several of them."""

import functools
import math
import random
from dataclasses import dataclass, field
from itertools import combinations

import torch.nn.functional as F

from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release


@dataclass
class Option:
    #: Fields of a `Job`. Dicts are merged with those of other options.
    fields: dict = field(default_factory=dict)
    since: str = "0.12"


def model(since="0.12", **fields):
    return Option({"model": fields}, since)


def gpt(**arguments):
    return Option({"gpt": arguments})


def experts(since="0.12", **fields):
    return model(since, **{"num_moe_experts": 4, "moe_router_topk": 2} | fields)


def balanced(kind, since="0.12"):
    return experts(since, moe_router_load_balancing_type=kind, moe_aux_loss_coeff=0.5)


def layout(ranks=1, since="0.12", **fields):
    return Option({"world_size": ranks, "layout": fields}, since)


def recomputed(*modules):
    return layout(recompute_granularity="selective", recompute_modules=list(modules))


def also(option, **fields):
    return Option(option.fields | fields, option.since)


MODELS = {
    "layernorm": model(normalization="LayerNorm"),
    "epsilon": model(layernorm_epsilon=0.01),
    "zero-centred": model(layernorm_zero_centered_gamma=True),
    "residual-after-norm": model(apply_residual_connection_post_layernorm=True),
    "biases": model(add_bias_linear=True),
    "qkv-bias": model(add_qkv_bias=True),
    "gelu": model(activation_func=F.gelu, gated_linear_unit=False),
    "geglu": model(activation_func=F.gelu),
    "fused-activation": model(bias_activation_fusion=True, bias_dropout_fusion=True),
    "fused-geglu": model(activation_func=F.gelu, bias_activation_fusion=True),
    "clamp": experts("0.16", activation_func_clamp_value=0.3),
    "glu-offset": model("0.16", glu_linear_offset=1.0),
    "one-query-group": model("0.16", num_query_groups=1),
    "qk-norm": model(qk_layernorm=True),
    "output-gate": model("0.16", attention_output_gate=True),
    "softmax-scale": model(softmax_scale=0.7),
    "layer-scaling": model(apply_query_key_layer_scaling=True),
    "softmax-off-by-one": model("0.16", softmax_type="off-by-one"),
    "softmax-learnable": model("0.16", softmax_type="learnable"),
    "softcap": model("0.21", attn_logit_softcapping=0.5),
    "window": model(window_size=(5, 0)),
    "window-skipped": model("0.16", window_size=(5, 0), window_attn_skip_freq=2),
    "rope-interleaved": model(rotary_interleaved=True),
    "rope-skipped": model("0.16", no_rope_freq=2),
    "rope-partial": gpt(rotary_percent=0.5, rotary_base=100),
    "rope-scaled": gpt(rope_scaling=True, rope_scaling_factor=32.0, seq_len_interpolation_factor=2),
    "learned-positions": gpt(position_embedding_type="learned_absolute"),
    "tied": gpt(share_embeddings_and_output_weights=True),
    "gathered-logits": gpt(parallel_output=False),
    "per-token": model(calculate_per_token_loss=True),
    "mtp": model(mtp_num_layers=2, mtp_loss_scaling_factor=1.0),
    "experts": experts(),
    "experts-alternate": experts(moe_layer_freq=2),
    "pre-softmax": experts(moe_router_pre_softmax=True, moe_router_topk_scaling_factor=2.5),
    "expert-bias": experts(moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True),
    "probs-on-input": experts(
        moe_router_topk=1, moe_router_pre_softmax=True, moe_apply_probs_on_input=True
    ),
    "shared-expert": experts(moe_shared_expert_intermediate_size=32),
    "shared-gate": experts(
        "0.16", moe_shared_expert_intermediate_size=32, moe_shared_expert_gate=True
    ),
    "aux-loss": balanced("aux_loss"),
    "seq-aux-loss": balanced("seq_aux_loss"),
    "global-aux-loss": balanced("global_aux_loss", "0.16"),
    "z-loss": experts(moe_z_loss_coeff=0.1),
    "padded": Option({"padded": True}, "0.16"),
    "documents": Option({"documents": "masked"}),
    "packed": Option({"documents": "packed"}),
    "frozen-embedding": Option({"freeze": ("embedding",)}),
    "frozen-but-mlp": Option({"freeze": ("embedding", "attention", "norm", "output_layer")}),
    "frozen-layers": Option({"freeze": ("embedding", "decoder.layers")}),
}

_MOE = MODELS["experts"].fields["model"]
_TP = {"tensor_model_parallel_size": 2}
_PP = {"pipeline_model_parallel_size": 2}
_VPP = {
    "virtual_pipeline_model_parallel_size": 2,
    "overlap_p2p_comm": True,
    "batch_p2p_comm": False,
}
_FULL = {"recompute_granularity": "full", "recompute_num_layers": 1}
_SHARDED = {"use_distributed_optimizer": True}

LAYOUTS = {
    "tp": layout(2, **_TP),
    "sp": layout(2, **_TP, sequence_parallel=True),
    "pp": layout(2, **_PP),
    "vpp": also(layout(2, **_PP, **_VPP), model={"num_layers": 4}),
    "cp": layout(2, context_parallel_size=2),
    "ulysses": layout(2, context_parallel_size=2, cp_comm_type="a2a"),
    "dp": layout(2),
    "sharded": also(layout(2), ddp=_SHARDED),
    "overlap": also(
        layout(2),
        ddp=_SHARDED
        | {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000},
    ),
    "ep": also(layout(2, expert_model_parallel_size=2), model=_MOE),
    "etp1": also(
        layout(2, **_TP, sequence_parallel=True, expert_tensor_parallel_size=1), model=_MOE
    ),
    "allgather": also(layout(moe_token_dispatcher_type="allgather"), model=_MOE),
    "shared-overlap": also(
        layout(moe_shared_expert_overlap=True, moe_token_dispatcher_type="alltoall"),
        **MODELS["shared-expert"].fields,
    ),
    "recompute": layout(**_FULL, recompute_method="uniform"),
    "recompute-block": layout(**_FULL, recompute_method="block"),
    "recompute-parts": recomputed("core_attn", "layernorm", "mlp"),
    "recompute-experts": also(recomputed("moe"), model=_MOE),
    "level0": Option({"flags": {"optimization_level": 0}}),
}


_OPTIONS = MODELS | LAYOUTS
_EXPERTS = " ".join(
    n for n, x in _OPTIONS.items() if "num_moe_experts" in x.fields.get("model", ())
)
#: No job has an option from each list of a row: they contradict each other, or Megatron or we
#: refuse them by name.
_APART = [
    ("tp", _EXPERTS),
    ("tp sp etp1", "tp sp etp1"),
    ("pp", "vpp"),
    ("cp ulysses", "cp ulysses softcap softmax-off-by-one softmax-learnable"),
    ("packed", "level0 softcap softmax-off-by-one softmax-learnable"),
    ("fused-activation", "gelu geglu"),
    ("fused-geglu", f"glu-offset gelu {_EXPERTS}"),
    ("gelu", "clamp glu-offset"),
    ("clamp", "glu-offset"),
    ("biases", "shared-expert shared-gate shared-overlap"),
    ("biases", "sp", _EXPERTS),
    *([] if release.at_least("0.16") else [("biases", _EXPERTS), ("mtp", "packed")]),
]


def _settings(name):
    for key, value in _OPTIONS[name].fields.items():
        yield from value.items() if isinstance(value, dict) else [(key, value)]


def _fits(name, chosen):
    """Whether this release has the option, and it neither overrides nor excludes another."""
    settings = dict(_settings(name))
    if any(settings.get(key, value) != value for x in chosen for key, value in _settings(x)):
        return False
    for row in _apart_from(name):
        if all(names.intersection(chosen) for names in row):
            return False
    return release.at_least(_OPTIONS[name].since)


@functools.cache
def _apart_from(name):
    rows = [[set(names.split()) for names in row] for row in _APART]
    return [row[:n] + row[n + 1 :] for row in rows for n in range(len(row)) if name in row[n]]


def possible(names):
    chosen = names.split()
    return all(_fits(name, chosen[:n]) for n, name in enumerate(chosen))


def covering(seed, most_ranks=4, most_options=16):
    """Jobs in which each model option meets every other option that it can."""
    draw, names = random.Random(seed), list(filter(possible, _OPTIONS))
    unmet = {(a, b) for a, b in combinations(names, 2) if a in MODELS and _fits(a, [b])}
    while unmet:
        chosen = list(draw.choice(sorted(unmet)))
        while len(chosen) < most_options:
            gains = {
                name: sum((name, x) in unmet or (x, name) in unmet for x in chosen)
                for name in draw.sample(names, len(names))
                if name not in chosen and _ranks([*chosen, name]) <= most_ranks
            }
            useful = (name for name in sorted(gains, key=gains.get, reverse=True) if gains[name])
            if not (best := next((name for name in useful if _fits(name, chosen)), None)):
                break
            chosen.append(best)
        chosen.sort(key=names.index)
        unmet -= set(combinations(chosen, 2))
        yield " ".join(chosen)


def each_once():
    """A few models that have each option between them."""
    models = [[]]
    for name in filter(possible, MODELS):
        if not any(_fits(name, chosen) and len(chosen) < 6 for chosen in models):
            models.append([])
        next(x for x in models if _fits(name, x) and len(x) < 6).append(name)
    return [" ".join(chosen) for chosen in models]


def _ranks(chosen):
    return math.prod(_OPTIONS[name].fields.get("world_size", 1) for name in chosen)


def job(names, **more):
    """The job with the options that `names` lists. Its loss masks are uneven."""
    fields = {"model": {"num_layers": 2}, "world_size": 1, "steps": 1, "uneven": True}
    for name in names.split():
        for key, value in _OPTIONS[name].fields.items():
            if key == "world_size":
                value *= fields[key]
            fields[key] = fields.get(key, {}) | value if isinstance(value, dict) else value
    degrees = [fields.get("layout", {}).get(f"{kind}_parallel_size", 1) for kind in _KINDS]
    replicas = fields["world_size"] // (degrees[0] * degrees[1] * degrees[2])
    if "global-aux-loss" in names:
        fields["concurrent"] = replicas
    return Job(**fields | {"microbatches": 4 * replicas} | more)


_KINDS = ("tensor_model", "pipeline_model", "context")
