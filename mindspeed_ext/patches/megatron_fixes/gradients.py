"""Gradients that Megatron gets wrong, or never finishes, under some layout."""

from typing import Any

from mindspeed_ext.patches import changes, release
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.pipeline_parallel.schedules.forward_step",
    reason="Each rank holds a part of the router's losses, and the parts are averaged, not summed.",
    until="0.19",
)
def whole_router_losses(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    config, result = bind(original, args, kwargs).arguments["config"], original(*args, **kwargs)
    per_token, parts = getattr(config, "calculate_per_token_loss", False), 1
    if per_token or not release.has(changes.LOCAL_TOKEN_COUNTS):
        parts *= config.context_parallel_size
    if per_token and config.sequence_parallel:
        parts *= config.tensor_model_parallel_size
    if parts > 1 and getattr(config, "num_moe_experts", None):
        MoEAuxLossAutoScaler.main_loss_backward_scale.mul_(parts)
    return result


@PATCHES.wrap(
    "megatron.core.transformer.mlp.MLP.forward",
    reason="A recomputed MLP that returns its bias itself makes the backward pass loop.",
    order=1,
)
def bias_as_view(original: Call, mlp: Any, *args: Any, **kwargs: Any) -> Any:
    output, bias = original(mlp, *args, **kwargs)
    recomputed = bias is not None and mlp.config.recompute_granularity == "selective"
    return output, bias.view_as(bias) if recomputed else bias
