"""Sliding windows in local attention."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindspeed_ext.ops.masks import Band, hidden_mask
from mindspeed_ext.patches import changes
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
ATTENTION = "megatron.core.transformer.dot_product_attention.DotProductAttention"


def build_with(init: Callable[..., None], call: inspect.BoundArguments, **fields: Any) -> Any:
    """Show a module's `__init__` other values of its config's fields. Returns the true config."""
    config = call.arguments["config"]
    call.arguments["config"] = shown = copy.copy(config)
    vars(shown).update(fields)
    init(*call.args, **call.kwargs)
    call.args[0].config = config
    return config


@PATCHES.wrap(
    f"{ATTENTION}.__init__",
    reason="It asserts against a sliding window.",
    until=changes.LOCAL_SLIDING_WINDOW,
)
def allow_window(original: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, (module, *args), kwargs)
    config = build_with(original, call, window_size=None)
    if config.window_size:  # Later releases keep it in the same place.
        module.scale_mask_softmax.window_size = config.window_size


@PATCHES.wrap(
    "megatron.core.fusions.fused_softmax.FusedScaleMaskSoftmax.forward",
    reason="Calls that go to stock attention must keep the window too.",
    until=changes.LOCAL_SLIDING_WINDOW,
)
def mask_window(
    original: Callable[..., Tensor],
    softmax: Any,
    scores: Tensor,
    mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if window := getattr(softmax, "window_size", None):
        band = Band.of(scores.shape[2], scores.shape[3], False, window)
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        return softmax.forward_torch_softmax(scores, hidden_mask(band, mask, scores.device))
    return original(softmax, scores, mask, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.fusions.fused_softmax.FusedScaleMaskSoftmax.forward_torch_softmax",
    reason="With a window it drops the mask, and attends across documents.",
    since=changes.LOCAL_SLIDING_WINDOW,
    until="0.21",
)
def keep_mask(original: Callable[..., Tensor], softmax: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, (softmax, *args), kwargs)
    if softmax.window_size is not None and (mask := call.arguments["mask"]) is not None:
        call.arguments["input"] = softmax.mask_func(call.arguments["input"], mask)
    return original(*call.args, **call.kwargs)
