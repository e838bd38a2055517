"""The feature behind `ops.swiglu`."""

from argparse import Namespace

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import mlp


class FusedSwiGLU(FusedFeature):
    """SwiGLU as one operator."""

    name = "fused-swiglu"
    flag = "--use-fused-swiglu"
    patch_sets = (mlp.PATCHES,)

    def validate_args(self, args: Namespace) -> None:
        self.flag_needs(args, "swiglu", (True,), "--swiglu")
