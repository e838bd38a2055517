"""The feature behind `ops.rope`."""

from argparse import Namespace

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import rope


class FusedRope(FusedFeature):
    """Rotary position embedding as one operator."""

    name = "fused-rope"
    flag = "--use-fused-rotary-pos-emb"
    patch_sets = (rope.PATCHES,)

    def validate_args(self, args: Namespace) -> None:
        rotary = ("rope", "yarn", "mrope")
        self.flag_needs(args, "position_embedding_type", rotary, "--position-embedding-type rope")
