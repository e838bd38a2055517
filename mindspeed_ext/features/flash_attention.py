"""The feature behind `ops.attention`."""

from argparse import Namespace

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import attention


class FlashAttention(FusedFeature):
    """Attention that never stores the scores."""

    name = "flash-attention"
    flag = "--use-flash-attn"
    patch_sets = (attention.PATCHES,)

    def prepare_args(self, args: Namespace) -> None:
        if self.is_on(args):
            attention.drop_dataloader_mask(args)
