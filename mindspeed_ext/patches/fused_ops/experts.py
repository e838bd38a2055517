"""The experts and their router through `ops.grouped_linear`, on their own parameters."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.patches.fused_ops import main_grads, mlp
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_DDP = "megatron.core.distributed.distributed_data_parallel"


def _can_bypass(module: Any, stock_class: Any) -> bool:
    """Whether nobody relies on `module` being called: no adapter, no hook but Megatron's own."""
    return (
        type(module) is stock_class
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
        and all(getattr(h, "__module__", "") == _DDP for h in module._forward_pre_hooks.values())
    )


def _linears(experts: Any) -> tuple[list[Any], list[Any]] | None:
    """Every expert's first and second linear layer, if they all can be bypassed."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import MLP

    if not all(_can_bypass(expert, MLP) for expert in experts):
        return None
    first, second = [e.linear_fc1 for e in experts], [e.linear_fc2 for e in experts]
    stock = all(_can_bypass(layer, ColumnParallelLinear) for layer in first) and all(
        _can_bypass(layer, RowParallelLinear) for layer in second
    )
    return (first, second) if stock and getattr(first[0], "gtp_remat_size", 1) == 1 else None


def _is_plain(expert: Any, x: Tensor) -> bool:
    config = expert.config
    return not (
        config.fp8
        or getattr(config, "fp4", None)
        or mlp.has_variant(config)
        or (config.bias_activation_fusion and not mlp.is_swiglu(expert))
        or torch.is_autocast_enabled(x.device.type)
        or not main_grads.is_plain(expert.linear_fc1.weight)
    )


def _grouped(layers: list[Any], counts: list[int], x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The layers as one. Their ranks' communication is the token dispatcher's job."""
    for layer in layers:
        for hook in layer._forward_pre_hooks.values():
            hook(layer, (x,))  # With --overlap-param-gather, this waits for the parameters.
    weights = [layer.weight for layer in layers]
    buffers = main_grads.of(weights) if layers[0].gradient_accumulation_fusion else None
    out = ops.grouped_linear(x, weights, counts, grad_buffers=buffers)
    if buffers:
        main_grads.mark_when_filled(weights, out)
    if layers[0].bias is None:
        return out, None
    biases = [layer.bias.expand(count, -1) for layer, count in zip(layers, counts, strict=True)]
    return out, torch.cat(biases)


@PATCHES.wrap(
    "megatron.core.transformer.moe.experts.SequentialMLP.forward",
    reason="Stock runs one small MLP after another.",
)
def forward(
    original: Call,
    module: Any,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    x, experts = permuted_local_hidden_states, module.local_experts
    linears = _linears(experts) if len(experts) > 1 else None
    if args or kwargs or linears is None or not _is_plain(experts[0], x):
        return original(module, x, tokens_per_expert, permuted_probs, *args, **kwargs)
    probs = permuted_probs
    if module.config.moe_apply_probs_on_input:
        x, probs = (x * probs.unsqueeze(-1)).to(x.dtype), torch.ones_like(probs)
    counts = tokens_per_expert.tolist()
    fc1, fc2 = (partial(_grouped, layers, counts) for layers in linears)
    return mlp.feed_forward(experts[0], fc1, fc2, x, probs)


@PATCHES.wrap(
    "megatron.core.transformer.moe.router.Router.gating",
    reason="Gradient-accumulation fusion leaves out the router's weight.",
)
def gating(original: Call, router: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    weight, config = router.weight, router.config
    plain = (
        config.gradient_accumulation_fusion
        and not (args or kwargs)
        and (input.device, input.dtype) == (weight.device, weight.dtype)
        and config.moe_router_dtype is None
        and getattr(router, "bias", None) is None
        and not torch.is_autocast_enabled(input.device.type)
    )
    buffers = main_grads.of([weight]) if plain else None
    if not buffers:
        return original(router, input, *args, **kwargs)
    rows = input.flatten(0, -2)
    logits = ops.grouped_linear(rows, [weight], [len(rows)], grad_buffers=buffers)
    main_grads.mark_when_filled([weight], logits)
    return logits.unflatten(0, input.shape[:-1])
