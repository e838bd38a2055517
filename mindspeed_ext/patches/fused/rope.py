"""Rotary embedding through `ops.rope`. Packed sequences reach the same function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_VARIANTS = ("multi_latent_attention", "mla_rotary_interleaved", "inverse")


@once_per_tensor
def _tables(freqs: Tensor, mscale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # A training step may be the next to use them.
        return (freqs.cos() * mscale).to(dtype), (freqs.sin() * mscale).to(dtype)


@PATCHES.wrap(
    "megatron.core.models.common.embeddings.rope_utils._apply_rotary_pos_emb_bshd",
    reason="Stock recomputes its tables in every layer and copies the input three times.",
)
def apply(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    given = bind(original, args, kwargs).arguments
    x, freqs, mscale = given["t"], given["freqs"], given["mscale"]
    plain = x.dim() == 4 and freqs.shape[:-1] in ((len(x), 1, 1), (len(x), x.shape[1], 1))
    if not plain or freqs.requires_grad or any(given.get(name) for name in _VARIANTS):
        return original(*args, **kwargs)
    cos, sin = _tables(freqs, float(mscale), x.dtype)
    return ops.rope(x, cos, sin, interleaved=given["rotary_interleaved"])
