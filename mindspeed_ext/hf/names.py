"""Which rows of which Hugging Face tensors make up each of Megatron's unsharded tensors."""

import re
from typing import Any, NamedTuple

from mindspeed_ext.errors import ConfigError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
#: By checkpoint key. Megatron's may have more rows, as padding.
VOCABULARY = {"embedding.word_embeddings.weight": EMBEDDING, "output_layer.weight": HEAD}

_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)[._](weight|bias)")
#: Modules of a layer that are the same on both sides. Norms have two keys, by the layer's spec.
_WHOLE = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv.layer_norm": "input_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm": "post_attention_layernorm",
    "mlp.router": "{moe}.gate",
    "mlp.shared_experts.gate": "mlp.shared_expert_gate",
}
_MLPS = {
    "mlp": "mlp",
    "mlp.shared_experts": "mlp.shared_expert",
    "mlp.experts.experts": "{moe}.experts.{expert}",
}
PROJECTIONS, MIXTRAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class RowRange(NamedTuple):
    """`length` rows, from `start`, of the Hugging Face tensor `name`, which has `total`."""

    name: str
    start: int
    length: int
    total: int


def runs(
    key: str, leading: tuple[int, ...], rows: int, config: Any, hf_config: Any
) -> list[RowRange]:
    """The rows of `key`, in order. `leading` is its layer and expert, if not in `key`."""
    if key in VOCABULARY:
        if rows < hf_config.vocab_size:
            raise ConfigError(f"the model's vocabulary has {rows} of {hf_config.vocab_size} tokens")
        return [_all(VOCABULARY[key], hf_config.vocab_size)]
    if key == "decoder.final_layernorm.weight":
        return [_all("model.norm.weight", rows)]
    mixtral = hf_config.model_type == "mixtral"
    match = _KEY.fullmatch(key)
    if not (match and (found := _in_layer(match[2], rows, config, mixtral))):
        raise ConfigError(f"a {hf_config.model_type} model has no place for Megatron's {key}")
    place = (int(match[1]), *leading) if match[1] else leading
    fields = {"moe": "block_sparse_moe" if mixtral else "mlp", "expert": place[-1]}
    return [
        run._replace(name=f"model.layers.{place[0]}.{run.name.format(**fields)}.{match[3]}")
        for run in found
    ]


def _all(name: str, rows: int) -> RowRange:
    return RowRange(name, 0, rows, rows)


def _in_layer(module: str, rows: int, config: Any, mixtral: bool) -> list[RowRange]:
    if module in _WHOLE:
        return [_all(_WHOLE[module], rows)]
    if module == "self_attention.linear_qkv":
        return _query_key_value(config)
    owner, _, linear = module.rpartition(".")
    if owner not in _MLPS:
        return []
    projections = MIXTRAL_PROJECTIONS if mixtral else PROJECTIONS
    gate, up, down = (f"{_MLPS[owner]}.{name}" for name in projections)
    halves = [_all(gate, rows // 2), _all(up, rows // 2)]
    return {"linear_fc1": halves, "linear_fc2": [_all(down, rows)]}.get(linear, [])


def _query_key_value(config: Any) -> list[RowRange]:
    """Megatron keeps each group's queries, key and value together."""
    groups, head = config.num_query_groups, config.kv_channels
    sizes = {"q": head * config.num_attention_heads // groups, "k": head, "v": head}
    return [
        RowRange(f"self_attn.{kind}_proj", group * size, size, groups * size)
        for group in range(groups)
        for kind, size in sizes.items()
    ]
