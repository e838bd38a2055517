"""Norm layers with the options that Megatron leaves to Transformer Engine and apex."""

from typing import Any

import torch
import torch.nn.functional as F

from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


class _Gain:
    weight: torch.nn.Parameter
    zero_centered = False
    returns_residual = False
    gradient_accumulation_fusion = False

    def gain(self) -> torch.Tensor:
        """What the normalised input is multiplied by."""
        return self.weight + 1 if self.zero_centered else self.weight


class LayerNorm(_Gain, torch.nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(self.weight.dtype)  # the residual stream may be fp32
        return F.layer_norm(x, self.normalized_shape, self.gain(), self.bias, self.eps)


class RMSNorm(_Gain, torch.nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.normalized_shape, self.gain(), self.eps)


@PATCHES.wrap(
    "megatron.core.transformer.torch_norm.WrappedTorchNorm.__new__",
    moved={changes.CORE_OPS: "megatron.core.ops.norm.torch_norm.WrappedTorchNorm.__new__"},
    reason="Torch norms refuse sequence parallelism and a zero-centred gain.",
)
def build_norm(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    config = given["config"]
    norm: LayerNorm | RMSNorm
    if config.normalization == "LayerNorm":
        norm = LayerNorm(given["hidden_size"], given["eps"])
    elif config.normalization == "RMSNorm":
        norm = RMSNorm(given["hidden_size"], given["eps"])
        vars(norm.weight)["is_rmsnorm_weight"] = True
    else:
        return original(*args, **kwargs)
    norm.gradient_accumulation_fusion = config.gradient_accumulation_fusion
    if config.layernorm_zero_centered_gamma:
        norm.zero_centered = True
        torch.nn.init.zeros_(norm.weight)
    for parameter in norm.parameters():
        # Megatron sums the gradients of parameters so marked over the tensor-parallel group.
        vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return norm
