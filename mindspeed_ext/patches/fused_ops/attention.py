"""Local attention through `ops.attention`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.patches.fused_ops.packing import (
    attend_packed,
    document_bounds,
    end_to_end,
    is_bounds,
    side_by_side,
)
from mindspeed_ext.patches.megatron_fixes.windows import ATTENTION
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()


@once_per_tensor
def _is_triangle(mask: Tensor) -> bool:
    """Whether a square mask hides exactly the keys after each query."""
    varies_along_a_diagonal = (mask[..., 1:, 1:] ^ mask[..., :-1, :-1]).any()
    return not (varies_along_a_diagonal | mask[..., 0].any() | ~mask[..., 0, 1:].all())


def is_causal(module: Any, packed: bool) -> bool:
    """For a call without a mask. As in stock, a window's own right bound overrules the type."""
    if packed:
        return "causal" in module.attn_mask_type.name
    return module.attn_mask_type.name == "causal" and (_window(module) or (-1, -1))[1] < 0


def _masking(module: Any, mask: Tensor | None, query: Tensor, key: Tensor) -> dict[str, Any]:
    """What stock hides: the given mask and the window, or with neither, what the type says."""
    if mask is None:
        return {"causal": is_causal(module, packed=False)}
    square = len(query) == len(key) and mask.shape[-2:] == (len(query), len(key))
    return {"causal": True} if square and _is_triangle(mask) else {"mask": mask}


def _window(module: Any) -> tuple[int, int] | None:
    return getattr(module.scale_mask_softmax, "window_size", None)


def unsupported(module: Any, given: dict[str, Any]) -> str | None:
    """The first thing that this call needs and the operator lacks."""
    mask, packing = given["attention_mask"], given["packed_seq_params"]
    needs = {
        "logit softcapping": getattr(module, "softcap", None) is not None,
        "a softmax offset": getattr(module, "softmax_offset", None) is not None,
        "an attention bias": given["attention_bias"] is not None,
        "attention dropout of 1": module.attention_dropout.p == 1,
        "dynamic context parallelism": (getattr(packing, "local_cp_size", None) or 1) > 1,
        "a format other than thd": packing is not None and packing.qkv_format != "thd",
        "a mask that is not boolean or differs between heads": packing is None
        and mask is not None
        and not is_bounds(mask)
        and (mask.dtype != torch.bool or mask.shape[-3:-2].numel() > 1),
    }
    return next((need for need, needed in needs.items() if needed), None)


def options(module: Any) -> dict[str, Any]:
    """The operator's arguments that the module fixes."""
    dropout = module.attention_dropout
    return {
        # Query-key layer scaling divides by the layer's number, and the softmax multiplies it back.
        "scale": module.softmax_scale * (module.scale_mask_softmax.scale or 1),
        "window": _window(module),
        "dropout_p": dropout.p if dropout.training else 0.0,
    }


def dropout_stream(module: Any) -> AbstractContextManager[Any]:
    """As in stock, ranks that hold different heads of the same tokens drop differently."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    forks = options(module)["dropout_p"] > 0 and not module.config.sequence_parallel
    return get_cuda_rng_tracker().fork() if forks else nullcontext()


@PATCHES.wrap(
    f"{ATTENTION}.forward",
    reason="Stock stores every attention score and refuses packed sequences.",
)
def forward(original: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(original, (module, *args), kwargs).arguments
    query, key, value, packing = (given[n] for n in ("query", "key", "value", "packed_seq_params"))
    if lacking := unsupported(module, given):
        if packing is not None:
            raise ConfigError(f"attention over packed sequences does not support {lacking}")
        return original(module, *args, **kwargs)

    attend: Callable[..., Tensor] = partial(ops.attention, **options(module))
    with dropout_stream(module):
        if packing is not None:
            causal = is_causal(module, packed=True)
            out = attend_packed(partial(attend, causal=causal), query, key, value, packing)
        elif bounds := document_bounds(given["attention_mask"], query):
            out = attend(*map(end_to_end, (query, key, value)), causal=True, cu_seqlens_q=bounds)
            out = side_by_side(out, query.shape[1])
        else:
            out = attend(query, key, value, **_masking(module, given["attention_mask"], query, key))
    return out.flatten(-2).contiguous()


def drop_dataloader_mask(args: Namespace) -> None:
    """Stop the data loader from building an s x s mask a sample, if it would only say "causal"."""
    window = getattr(args, "window_size", None)
    if not (args.spec or (window and window[1] > 0)):
        args.create_attention_mask_in_dataloader = False
