"""The feature behind `ops.cross_entropy`."""

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import loss


class FusedLoss(FusedFeature):
    """The vocabulary-parallel loss, without an fp32 copy of the logits."""

    name = "fused-loss"
    patch_sets = (loss.PATCHES,)
