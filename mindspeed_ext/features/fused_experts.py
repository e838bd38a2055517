"""The feature behind `ops.grouped_linear`, `ops.permute` and `ops.unpermute`."""

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import experts, permutation


class FusedExperts(FusedFeature):
    """Token permutation, and all local experts as one grouped product."""

    name = "fused-experts"
    patch_sets = (
        experts.PATCHES,
        permutation.PATCHES,
    )
