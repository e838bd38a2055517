"""The router's losses and counters, whatever the layout, the padding and the precision.

Each loss is a mean over the real tokens of a whole microbatch, or with
`calculate_per_token_loss` their sum. A rank computes its own tokens' share.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import holding

PATCHES = PatchSet()
_ROUTER = "megatron.core.transformer.moe.router.TopKRouter"
_UTILS = "megatron.core.transformer.moe.moe_utils"
#: While a z-loss is a mean, the ranks that share its microbatch.
_z_loss_group: ContextVar[Any] = ContextVar("z_loss_group", default=None)


@PATCHES.wrap(
    f"{_ROUTER}._apply",
    reason="Halving the model also halves the router's token counters and its expert bias.",
)
def keep_buffer_precision(original: Call, router: Any, *args: Any, **kwargs: Any) -> Any:
    before = dict(router.named_buffers(recurse=False))
    result = original(router, *args, **kwargs)
    for name, buffer in before.items():
        if (moved := getattr(router, name)).dtype != buffer.dtype:
            setattr(router, name, buffer.to(moved.device))
    return result


@PATCHES.wrap(
    f"{_ROUTER}.get_aux_loss_coeff",
    reason="The global loss is divided by DP twice, and a per-token sequence loss by the batch.",
    since=changes.GLOBAL_AUX_LOSS,
)
def whole_coefficient(
    original: Call, router: Any, aux_loss_type: str, *args: Any, **kwargs: Any
) -> float:
    """Megatron logs a loss divided by this number, so only its gradient changes."""
    coefficient = original(router, aux_loss_type, *args, **kwargs)
    if coefficient and aux_loss_type == "global_aux_loss":
        return coefficient * router.tp_dp_cp_group.size() / router.tp_cp_group.size()
    if aux_loss_type == "seq_aux_loss":
        return coefficient * getattr(router, "summed_sequences", 1)
    return coefficient


@PATCHES.wrap(
    f"{_ROUTER}._apply_seq_aux_loss",
    reason="The per-token sequence loss counts the tokens of one sequence only.",
    since=changes.ROUTER_PADDING_MASK,
    until="0.19",
)
def count_sequences(original: Call, router: Any, *args: Any, **kwargs: Any) -> Any:
    if router.calculate_per_token_loss:
        router.summed_sequences = bind(original, (router, *args), kwargs).arguments["bsz"]
    return original(router, *args, **kwargs)


@PATCHES.wrap(
    f"{_ROUTER}._apply_global_aux_loss",
    reason="The global aux loss takes all replicas and earlier microbatches to be equally long.",
    since=changes.GLOBAL_AUX_LOSS,
)
def count_global_tokens(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["with_padding_mask"] = True  # so that tokens are counted, and not assumed
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    f"{_UTILS}.get_tokens_per_expert_and_token_count",
    reason="With padding, a rank weighs its share of a loss by its own number of real tokens.",
    since=changes.ROUTER_PADDING_MASK,
)
def even_token_shares(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    if not call.arguments["with_padding_mask"]:
        return original(*args, **kwargs)
    call.arguments["with_padding_mask"] = False
    counts, rows, all_rows = original(*call.args, **call.kwargs)
    tokens = counts.sum() / call.arguments["topk"]
    return counts, tokens * (rows / all_rows), tokens


@PATCHES.wrap(
    f"{_UTILS}.switch_load_balancing_loss_func",
    reason="The aux loss divides the experts' loads by other tokens than were counted, or by "
    "zero, and multiplies them in half precision.",
)
def load_as_fractions(original: Call, *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, args, kwargs)
    given = call.arguments
    given["probs"] = given["probs"].to(torch.promote_types(given["probs"].dtype, torch.float32))
    if torch.is_tensor(tokens := given.get("total_num_tokens")):
        # One row, or for the sequence loss one a sequence; `tokens` is then their mean length.
        loads = given["tokens_per_expert"].view(-1, given["num_experts"]).float()
        divisors = loads.sum(1, keepdim=True).clamp(min=1e-6) * tokens.clamp(min=1 / len(loads))
        given.update(tokens_per_expert=(loads / divisors).flatten(), total_num_tokens=1, topk=1)
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    f"{_ROUTER}.apply_z_loss",
    reason="With padding, the z-loss averages the ranks' means, however few tokens each has.",
    since=changes.ROUTER_PADDING_MASK,
)
def name_z_loss_group(original: Call, router: Any, *args: Any, **kwargs: Any) -> Any:
    with holding(_z_loss_group, None if router.calculate_per_token_loss else router.tp_cp_group):
        return original(router, *args, **kwargs)


@PATCHES.wrap(
    f"{_UTILS}.z_loss_func",
    reason="With padding, the z-loss averages the ranks' means, however few tokens each has.",
    since=changes.ROUTER_PADDING_MASK,
)
def weigh_z_loss(original: Call, *args: Any, **kwargs: Any) -> Tensor:
    loss, group = original(*args, **kwargs), _z_loss_group.get()
    padding = bind(original, args, kwargs).arguments["padding_mask"]
    if padding is None or group is None or group.size() == 1:
        return loss
    tokens = (~padding).sum()
    torch.distributed.all_reduce(total := tokens.clone(), group=group)
    return loss * (tokens * group.size() / total.clamp(min=1))


@PATCHES.wrap(
    f"{_ROUTER}._apply_expert_bias",
    reason="The expert bias lays the padding mask along the experts, and not along the tokens.",
    since=changes.ROUTER_PADDING_MASK,
    until="0.21",
)
def mask_tokens(original: Call, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    if (padding := call.arguments["padding_mask"]) is not None:
        call.arguments["padding_mask"] = padding.view(-1, 1)
    original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "megatron.core.models.gpt.gpt_model.GPTModel._preprocess",
    reason="Only the first pipeline stage cuts the padding mask for sequence parallelism.",
    since=changes.ROUTER_PADDING_MASK,
)
def cut_padding_mask(original: Call, model: Any, *args: Any, **kwargs: Any) -> Any:
    results = list(original(model, *args, **kwargs))
    hidden, padding = results[0] if model.pre_process else model.decoder.input_tensor, results[5]
    if padding is not None and model.config.sequence_parallel and torch.is_tensor(hidden):
        parts = padding.split(len(hidden), 1)
        results[5] = parts[model.pg_collection.tp.rank() % len(parts)].contiguous()
    return tuple(results)
