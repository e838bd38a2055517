"""The feature that keeps the host ahead of the device."""

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import syncs


class FewerSyncs(FusedFeature):
    """Fetch the values that a training step checks together."""

    name = "fewer-syncs"
    patch_sets = (syncs.PATCHES,)
    suits_cuda_graphs = False
