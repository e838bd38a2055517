"""The MLP's activation through `ops.swiglu`."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()

#: Options that make the activation more than `f(x)` or `f(gate) * up`, with their neutral values.
_VARIANTS = {
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_fp8_input_store": False,
    "glu_linear_offset": 0.0,
    "use_te_activation_func": False,
}

Linear = Callable[[Tensor], tuple[Tensor, Tensor | None]]


def is_swiglu(mlp: Any) -> bool:
    return mlp.config.gated_linear_unit and mlp.activation_func is F.silu


def has_variant(config: Any) -> bool:
    return any(getattr(config, name, neutral) != neutral for name, neutral in _VARIANTS.items())


def _activate(mlp: Any, x: Tensor) -> Tensor:
    if is_swiglu(mlp):
        return ops.swiglu(x)
    if mlp.config.gated_linear_unit:
        gate, up = x.chunk(2, dim=-1)
        return mlp.activation_func(gate) * up
    return mlp.activation_func(x)


def feed_forward(
    mlp: Any, fc1: Linear, fc2: Linear, x: Tensor, token_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """What `mlp` computes, with the given linear layers. Each returns its bias unadded."""
    x, bias = fc1(x)
    x = _activate(mlp, x if bias is None else x + bias)
    if token_scale is None:
        return fc2(x)
    token_scale = token_scale.unsqueeze(-1)
    x, bias = fc2((x * token_scale).to(x.dtype))
    return x if bias is None else (x + bias * token_scale).to(x.dtype), None


@PATCHES.wrap(
    "megatron.core.transformer.mlp.MLP.forward",
    reason="Stock SwiGLU keeps its intermediates, and is fused only by `torch.compile`.",
)
def forward(
    original: Call,
    mlp: Any,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if args or not is_swiglu(mlp) or has_variant(mlp.config):
        return original(mlp, hidden_states, per_token_scale, *args, **kwargs)
    return feed_forward(mlp, mlp.linear_fc1, mlp.linear_fc2, hidden_states, per_token_scale)
