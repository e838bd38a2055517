"""Options of the residual connections that Megatron accepts and does not act on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
FLAG = "apply_residual_connection_post_layernorm"
#: Among the arguments, so that a checkpoint tells whether its model followed the flag.
TAKES_EFFECT = "follows_post_layernorm_residual"
LAYER = "megatron.core.transformer.transformer_layer.TransformerLayer.__init__"
#: For each branch of a layer: its norm, and what adds its output to the residual.
_BRANCHES = {
    "self_attention": ("input_layernorm", "self_attn_bda"),
    "cross_attention": ("pre_cross_attn_layernorm", "cross_attn_bda"),
    "mlp": ("pre_mlp_layernorm", "mlp_bda"),
}


def wrap_residual_adds(layer: Any, wrapper: Callable[..., Tensor]) -> None:
    """Have `wrapper(branch, add, (output, bias), residual, dropout)` called for each branch."""
    from megatron.core.transformer.identity_op import IdentityOp

    def choose(branch: str, stock: Call, *args: Any) -> Callable[..., Tensor]:
        return partial(wrapper, branch, stock(*args))

    for branch, (_, name) in _BRANCHES.items():
        if not isinstance(stock := getattr(layer, name), IdentityOp):
            setattr(layer, name, partial(choose, branch, stock))


@PATCHES.wrap(
    LAYER,
    reason="With `--fp32-residual-connection`, the first layer rounds the residual to half.",
    until="0.17",
)
def add_in_fp32(original: Call, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if layer.config.fp32_residual_connection:
        wrap_residual_adds(layer, _add_in_fp32)


def _add_in_fp32(_: str, add: Callable[..., Tensor], output: Any, *rest: Any) -> Tensor:
    return add(tuple(x if x is None else x.float() for x in output), *rest)


@PATCHES.wrap(LAYER, reason="Nothing reads `--apply-residual-connection-post-layernorm`.")
def add_to_normed_input(original: Call, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if layer.config.apply_residual_connection_post_layernorm:
        layer.recompute_input_layernorm = layer.recompute_pre_mlp_layernorm = False
        wrap_residual_adds(layer, partial(_add_to_normed_input, layer))


def _add_to_normed_input(
    layer: Any, branch: str, add: Callable[..., Tensor], output: Any, residual: Tensor, *rest: Any
) -> Tensor:
    """The norm runs a second time: Megatron passes its output to the branch alone."""
    from megatron.core.transformer.identity_op import IdentityOp

    norm = getattr(layer, _BRANCHES[branch][0])
    if isinstance(norm, IdentityOp):
        raise ConfigError(
            "--apply-residual-connection-post-layernorm needs Megatron's local layer spec: "
            "Transformer Engine's has its norms inside the linear layers"
        )
    return add(output, norm(residual).to(residual.dtype), *rest)
