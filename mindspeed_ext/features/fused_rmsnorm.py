"""The feature behind `ops.rms_norm`."""

from argparse import Namespace

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import norm


class FusedRMSNorm(FusedFeature):
    """RMSNorm as one operator."""

    name = "fused-rmsnorm"
    flag = "--use-fused-rmsnorm"
    patch_sets = (norm.PATCHES,)

    def validate_args(self, args: Namespace) -> None:
        self.flag_needs(args, "normalization", ("RMSNorm",), "--normalization RMSNorm")
