"""The feature behind `ops.adamw`."""

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import optimizer


class FusedAdamW(FusedFeature):
    """AdamW as one pass over each tensor."""

    name = "fused-adamw"
    patch_sets = (optimizer.PATCHES,)
