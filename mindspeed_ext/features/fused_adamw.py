"""The feature behind `ops.adamw`."""

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import clipping, main_params, optimizer


class FusedAdamW(FusedFeature):
    """The optimizer's step on whole buffers, not on each parameter."""

    name = "fused-adamw"
    patch_sets = (optimizer.PATCHES, clipping.PATCHES, main_params.PATCHES)
    suits_cuda_graphs = False
