"""Local attention over a sequence that several ranks share."""

from typing import Any

from torch import Tensor

from mindspeed_ext.context_parallel.attention import attention
from mindspeed_ext.context_parallel.documents import Documents
from mindspeed_ext.context_parallel.masks import MaskSpec, arrange
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.patches import attention as local
from mindspeed_ext.patches.attention import ATTENTION
from mindspeed_ext.patches.context_parallel import limits
from mindspeed_ext.patches.context_parallel.dropout import per_rank_rng
from mindspeed_ext.patches.packing import document_bounds, end_to_end, on_host, side_by_side
from mindspeed_ext.patches.process_groups import extra, state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.process_groups.groups import ContextGroups
from mindspeed_ext.utils.attrs import swapped

PATCHES = PatchSet()
_arranged = once_per_tensor(arrange)


@PATCHES.wrap(f"{ATTENTION}.__init__", reason="Local attention asserts against CP.", order=1)
def allow_context_parallel(original: Call, module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, (module, *args), kwargs)
    config = call.arguments["config"]
    layout = state.layout()
    # 2D TP spreads a sequence over more ranks than the config says.
    if config.context_parallel_size == 1 and not (layout and layout.attention_cp > layout.cp):
        return original(module, *args, **kwargs)
    with swapped(config, context_parallel_size=1):
        original(module, *args, **kwargs)
    module.context_kind = call.arguments["cp_comm_type"]
    if module.context_kind is None and isinstance(config.cp_comm_type, str):
        module.context_kind = config.cp_comm_type  # Megatron passes none to cross-attention.
    limits.check_module(module, extra.context_groups(module.context_kind))


@PATCHES.wrap(
    "megatron.core.transformer.transformer_layer.TransformerLayer.__init__",
    reason="Megatron indexes a list of cp_comm_type by a layer number that starts at 1.",
    until="0.17",
)
def kind_by_layer(original: Call, layer: Any, *args: Any, **kwargs: Any) -> None:
    config = bind(original, (layer, *args), kwargs).arguments["config"]
    kinds = config.cp_comm_type
    with swapped(config, cp_comm_type=[None, *kinds] if isinstance(kinds, list) else kinds):
        original(layer, *args, **kwargs)


def _documents(cu_seqlens: Tensor, padded: Tensor | None, tokens: int) -> Documents:
    bounds = on_host(cu_seqlens)
    return Documents.packed(bounds, bounds if padded is None else on_host(padded), tokens)


def _attend(module: Any, given: dict[str, Any], groups: ContextGroups) -> Tensor:
    query, key, value = given["query"], given["key"], given["value"]
    mask, packing, size = given["attention_mask"], given["packed_seq_params"], groups.whole.size
    options = local.options(module)
    mask_spec = MaskSpec(local.is_causal(module, packed=packing is not None))
    if packing is None and (bounds := document_bounds(mask, query, size)):
        samples = (len(query) * size,) * query.shape[1]
        options["documents"] = (Documents(samples, samples, tuple(bounds)),) * 2
        query, key, value = (end_to_end(x)[:, None] for x in (query, key, value))
        out = attention(query, key, value, groups, MaskSpec(causal=True), **options)
        return side_by_side(out[:, 0], len(samples))
    if packing is None:
        if mask is not None:
            mask_spec = _arranged(mask, groups, len(query), len(key))
        return attention(query, key, value, groups, mask_spec, **options)
    options["documents"] = (
        _documents(packing.cu_seqlens_q, packing.cu_seqlens_q_padded, len(query) * size),
        _documents(packing.cu_seqlens_kv, packing.cu_seqlens_kv_padded, len(key) * size),
    )
    return attention(query[:, None], key[:, None], value[:, None], groups, mask_spec, **options)[
        :, 0
    ]


@PATCHES.wrap(f"{ATTENTION}.forward", reason="Stock sees only this rank's keys.", order=1)
def forward(original: Call, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if "context_kind" not in vars(module):
        return original(module, *args, **kwargs)
    given = bind(original, (module, *args), kwargs).arguments
    if lacking := local.unsupported(module, given):
        raise ConfigError(f"context-parallel attention does not support {lacking}")
    groups = extra.context_groups(module.context_kind)
    if local.options(module)["dropout_p"] == 0:
        return _attend(module, given, groups).flatten(-2).contiguous()
    with local.dropout_rng(module), per_rank_rng(groups.whole.index, given["query"].device):
        return _attend(module, given, groups).flatten(-2).contiguous()
