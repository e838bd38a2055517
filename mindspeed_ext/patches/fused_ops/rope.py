"""Rotary embedding through `ops.rope`. Packed sequences go there in one call."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.ops.transfer import upload
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.packing import on_host
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_ROPE = "megatron.core.models.common.embeddings.rope_utils"
_VARIANTS = ("multi_latent_attention", "mla_rotary_interleaved", "inverse")


@once_per_tensor
def _tables(freqs: Tensor, mscale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # A training step may be the next to use them.
        return (freqs.cos() * mscale).to(dtype), (freqs.sin() * mscale).to(dtype)


@PATCHES.wrap(
    f"{_ROPE}._apply_rotary_pos_emb_bshd",
    reason="Stock recomputes its tables in every layer and copies the input three times.",
)
def apply(original: Call, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(original, args, kwargs).arguments
    x, freqs, mscale = given["t"], given["freqs"], given["mscale"]
    plain = x.dim() == 4 and freqs.shape[:-1] in ((len(x), 1, 1), (len(x), x.shape[1], 1))
    if not plain or freqs.requires_grad or any(given.get(name) for name in _VARIANTS):
        return original(*args, **kwargs)
    cos, sin = _tables(freqs, float(mscale), x.dtype)
    return ops.rope(x, cos, sin, interleaved=given["rotary_interleaved"])


@once_per_tensor
def _picker(
    cu_seqlens: Tensor, tokens: int, rank: int, size: int, offsets: bool, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """A function from frequencies to those of this rank's tokens. It lives as long as the batch."""
    runs = []
    for start, end in pairwise(on_host(cu_seqlens)):
        run = np.arange(end - start) + start * offsets
        runs.append(run if size == 1 else run.reshape(2 * size, -1)[[rank, -1 - rank]].ravel())
    rows = np.concatenate(runs)
    index = upload(np.pad(rows, (0, tokens - len(rows))), device)

    @once_per_tensor
    def pick(freqs: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return freqs.index_select(0, index)

    return pick


@PATCHES.wrap(
    f"{_ROPE}._apply_rotary_pos_emb_thd",
    reason="Stock works out the positions in every layer, and waits for the device to do so.",
)
def apply_packed(original: Call, *args: Any, **kwargs: Any) -> Tensor:
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings import rope_utils

    given = bind(original, args, kwargs).arguments
    x, cu_seqlens, freqs = (given.pop(name) for name in ("t", "cu_seqlens", "freqs"))
    group = given.pop("cp_group", None) or parallel_state.get_context_parallel_group()
    bounds, longest, size = on_host(cu_seqlens), given.pop("max_seqlen", None), group.size()
    # Frequencies are by position in a sequence or, from 0.16, one for each token of the pack.
    offsets = len(freqs) == bounds[-1] if longest is None else len(freqs) > longest
    offsets = offsets and release.has(changes.PACKED_ROPE_OFFSETS)
    lengths = [end - start for start, end in pairwise(bounds)]
    cuts = bounds[-1] <= len(x) * size and (size == 1 or not any(n % (2 * size) for n in lengths))
    covered = (bounds[-1] if offsets else max(lengths)) <= len(freqs)
    if freqs.requires_grad or not (cuts and covered):
        return original(*args, **kwargs)
    pick = _picker(cu_seqlens, len(x), group.rank(), size, offsets, freqs.device)
    return rope_utils._apply_rotary_pos_emb_bshd(x[:, None], pick(freqs), **given).squeeze(1)
