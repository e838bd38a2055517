"""Multi-token prediction.

A depth's loss is the mean over the whole microbatch's tokens that still have a counted label that
far ahead. With `calculate_per_token_loss` it is each sample's mean, weighted by the sample's
counted tokens, and so does not depend on how samples fall into microbatches.
"""

import copy
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.megatron_fixes.recompute import given_padding
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_MTP = "megatron.core.transformer.multi_token_prediction"
_COUNTS = "The loss is divided by one rank's tokens, by zero, or per token by the wrong ones."
#: The padding mask of the layer that ran last, in releases that do not pass it on.
_padding: ContextVar[Tensor | None] = ContextVar("padding", default=None)


def _context_group() -> Any:
    from megatron.core.parallel_state import get_context_parallel_group

    return get_context_parallel_group()


def _shift(tensor: Tensor, given: dict[str, Any]) -> Tensor:
    """Each token's successor in its document."""
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    if not release.has(changes.PACKED_MTP):
        return roll_tensor(tensor)[0]
    group = given.get("cp_group") or _context_group()
    return roll_tensor(tensor, cp_group=group, packed_seq_params=given["packed_seq_params"])[0]


@PATCHES.wrap(
    f"{_MTP}.MultiTokenPredictionBlock.forward",
    moved={
        changes.MTP_LOSS_IN_MODEL: "megatron.core.models.gpt.gpt_model.GPTModel._postprocess",
        changes.PROCESS_MTP_LOSS: f"{_MTP}.process_mtp_loss",
    },
    reason=_COUNTS,
)
def weigh_tokens(original: Call, *args: Any, **kwargs: Any) -> Any:
    """Megatron rolls the loss mask once a depth, and gets our weights and divisor for it."""
    call = bind(original, args, kwargs)
    given = call.arguments
    config = given.get("config") or given["self"].config
    if not _needs_weights(config, given):
        return original(*args, **kwargs)
    derived = given["labels"] is None
    if derived:
        given["labels"] = _shift(given["input_ids"], given)
    mask = torch.ones_like(given["labels"]) if given["loss_mask"] is None else given["loss_mask"]
    masks = [_shift(mask.float(), given) if derived else mask.float()]
    for _ in range(config.mtp_num_layers):
        masks.append(_shift(masks[-1], given))
    counts = torch.stack(masks).sum(-1, keepdim=True)
    group = given.get("cp_group") or _context_group()
    if group.size() > 1:
        torch.distributed.all_reduce(counts, group=group)
    totals = counts.sum((1, 2)).clamp(min=1)
    # `process_mtp_loss` multiplies the per-token loss by this mask's sum over the divisor.
    previous = given["loss_mask"] = (totals[0] / (group.size() * mask.numel())).expand_as(mask)
    for depth in range(1, len(masks)):
        weights, divisor = masks[depth] * group.size(), totals[depth]
        if config.calculate_per_token_loss:
            weights, divisor = weights * (counts[0] / counts[depth].clamp(min=1)), totals[0]
            if not release.has(changes.PROCESS_MTP_LOSS):
                weights, divisor = weights / group.size(), divisor / group.size()
        vars(previous)["rolled"] = weights, divisor
        previous = weights
    return original(*call.args, **call.kwargs)


def _needs_weights(config: Any, given: dict[str, Any]) -> bool:
    if not config.mtp_num_layers or not getattr(given.get("self"), "post_process", True):
        return False
    if release.has(changes.MTP_GLOBAL_COUNTS):  # only its per-token weights are off
        plain = given["mtp_input_mask"] is None and config.attention_cp_layout == "zigzag"
        weighs = config.calculate_per_token_loss and not config.mtp_normalize_loss_by_main_tokens
        if not (plain and weighs) or config.dynamic_context_parallel:
            return False
    derives_labels = release.has(changes.MTP_DERIVES_LABELS) and given["input_ids"] is not None
    return given["labels"] is not None or derives_labels


@PATCHES.wrap(f"{_MTP}.roll_tensor", reason=_COUNTS, order=1)
def roll_to_weights(original: Call, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, "rolled", None) or original(tensor, *args, **kwargs)


@PATCHES.wrap(
    f"{_MTP}.roll_tensor",
    reason="Under context parallelism, a token's successor may be on another rank.",
    until="0.14",
)
def roll_across_ranks(original: Call, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    group = _context_group()
    if group.size() == 1:
        return original(tensor, *args, **kwargs)
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    torch.distributed.all_gather(parts, tensor.contiguous(), group=group)
    early, late = zip(*(part.chunk(2, -1) for part in parts), strict=True)
    whole, _ = original(torch.cat([*early, *reversed(late)], -1), *args, **kwargs)
    chunks = whole.chunk(2 * group.size(), -1)
    mine = torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], -1)
    return mine, mine.sum()


@PATCHES.wrap(
    f"{_MTP}.roll_tensor",
    reason="MTP finds packed documents by their lengths without their padding.",
    since=changes.PACKED_MTP,
    until="0.21",
)
def roll_padded_documents(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    packing = call.arguments["packed_seq_params"]
    if packing is not None and packing.cu_seqlens_q_padded is not None:
        call.arguments["packed_seq_params"] = padded = copy.copy(packing)
        padded.cu_seqlens_q = packing.cu_seqlens_q_padded
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    f"{_MTP}.MultiTokenPredictionLayer._get_embeddings",
    reason="MTP rolls one rank's part of the padding mask, and takes its end for a real token.",
    since=changes.MTP_PADDING_MASK,
    until="0.21",
)
def roll_padding(original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, (layer, *args), kwargs)
    padding, call.arguments["padding_mask"] = call.arguments["padding_mask"], None
    input_ids, position_ids, _, *rest = original(*call.args, **call.kwargs)
    if padding is not None:
        padding = _shift_padding(layer, padding, call.arguments["packed_seq_params"])
    return input_ids, position_ids, padding, *rest


def _shift_padding(layer: Any, padding: Tensor, packing: Any) -> Tensor:
    """Under sequence parallelism, `padding` and the result are this rank's part."""
    from megatron.core.parallel_state import get_tensor_model_parallel_group
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    real, tp = (~padding).int(), getattr(layer, "tp_group", get_tensor_model_parallel_group())
    if layer.sequence_parallel:
        real = gather_from_sequence_parallel_region(real.T.contiguous(), group=tp).T
    real = _shift(real, {"cp_group": layer.cp_group, "packed_seq_params": packing})
    parts = real.split(padding.shape[1], 1)
    return parts[tp.rank() % len(parts)] == 0


_UNTOLD: dict[str, Any] = {
    "reason": "MTP's routers count padding.",
    "since": changes.ROUTER_PADDING_MASK,
    "until": changes.MTP_PADDING_MASK,
}


@PATCHES.wrap("megatron.core.models.gpt.gpt_model.GPTModel._preprocess", order=1, **_UNTOLD)
def keep_padding_mask(original: Call, model: Any, *args: Any, **kwargs: Any) -> Any:
    results = original(model, *args, **kwargs)
    _padding.set(results[5])
    return results


@PATCHES.wrap(f"{_MTP}.MultiTokenPredictionLayer.forward", **_UNTOLD)
def pass_padding_mask(original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if (padding := _padding.get()) is None:
        return original(layer, *args, **kwargs)
    _padding.set(padding := _shift_padding(layer, padding, kwargs.get("packed_seq_params")))
    inner = (
        layer.mtp_model_layer if release.has(changes.MTP_MODEL_LAYER) else layer.transformer_layer
    )
    stock = layer._proj_and_transformer_layer

    def with_padding(*args: Any, **kwargs: Any) -> Any:
        """Recomputation keeps this function, and with it this microbatch's mask."""
        with given_padding(inner, padding):
            return stock(*args, **kwargs)

    layer._proj_and_transformer_layer = with_padding
    try:
        return original(layer, *args, **kwargs)
    finally:
        del layer._proj_and_transformer_layer


@PATCHES.wrap(
    f"{_MTP}.MultiTokenPredictionLayer._checkpointed_forward",
    reason="MTP's recomputation is given a padding mask, and takes none.",
    since=changes.MTP_PADDING_MASK,
    until="0.19",
)
def recompute_padded(original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
    bound, padding = copy.copy(layer), kwargs.pop("padding_mask", None)
    if padding is not None:
        run = partial(layer._proj_and_transformer_layer, padding_mask=padding)
        bound._proj_and_transformer_layer = run
    return original(bound, *args, **kwargs)


@PATCHES.wrap(
    f"{_MTP}.MultiTokenPredictionLayer.__init__",
    reason="MTP's attention looks up `--no-rope-freq` past the last layer.",
    since="0.16",
    until="0.17",
)
def number_from_one(original: Call, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if layer.config.no_rope_freq:
        layer.transformer_layer.self_attention.layer_number = layer.layer_number


@PATCHES.wrap(
    f"{_MTP}.MultiTokenPredictionBlock.forward",
    reason="MTP embeds each later token at the position of the present one.",
    until="0.13",
)
def roll_positions(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given, embed = call.arguments, call.arguments["embedding"]

    def embed_ahead(input_ids: Tensor, position_ids: Tensor) -> Tensor:
        given["position_ids"] = _shift(given["position_ids"], given)
        return embed(input_ids=input_ids, position_ids=given["position_ids"])

    if embed.add_position_embedding:
        given["embedding"] = embed_ahead
    return original(*call.args, **call.kwargs)


@PATCHES.replace(
    f"{_MTP}.all_gather_last_dim_from_tensor_parallel_region",
    reason="MTP's backward pass sums a gradient that every TP rank already has whole.",
    until="0.13",
    aliases=False,
)
def gather_projection(hidden_states: Tensor) -> Tensor:
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    return gather_from_tensor_model_parallel_region(hidden_states)
