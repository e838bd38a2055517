"""Sliding windows in local attention."""

from typing import Any

from torch import Tensor

from mindspeed_ext.ops.masks import Band, hidden_mask
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.attention import ATTENTION
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import swapped

PATCHES = PatchSet()


@PATCHES.wrap(
    f"{ATTENTION}.__init__",
    reason="Local attention asserts against a sliding window.",
    until=changes.LOCAL_SLIDING_WINDOW,
)
def allow_window(original: Call, module: Any, *args: Any, **kwargs: Any) -> None:
    config = bind(original, (module, *args), kwargs).arguments["config"]
    with swapped(config, window_size=None):
        original(module, *args, **kwargs)
    if config.window_size:  # Later releases keep it in the same place.
        module.scale_mask_softmax.window_size = config.window_size


@PATCHES.wrap(
    "megatron.core.fusions.fused_softmax.FusedScaleMaskSoftmax.forward",
    reason="Calls that go to stock attention must keep the window too.",
    until=changes.LOCAL_SLIDING_WINDOW,
)
def mask_window(
    original: Call, softmax: Any, scores: Tensor, mask: Any, *args: Any, **kwargs: Any
) -> Tensor:
    if window := getattr(softmax, "window_size", None):
        band = Band.of(scores.shape[2], scores.shape[3], window)
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        return softmax.forward_torch_softmax(scores, hidden_mask(band, mask, scores.device))
    return original(softmax, scores, mask, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.fusions.fused_softmax.FusedScaleMaskSoftmax.forward_torch_softmax",
    reason="With a window, the softmax drops the mask, and attends across documents.",
    since=changes.LOCAL_SLIDING_WINDOW,
    until="0.21",
)
def keep_mask(original: Call, softmax: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, (softmax, *args), kwargs)
    if softmax.window_size is not None and (mask := call.arguments["mask"]) is not None:
        call.arguments["input"] = softmax.mask_func(call.arguments["input"], mask)
    return original(*call.args, **call.kwargs)
