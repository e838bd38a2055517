"""The feature behind `ops.attention`."""

from argparse import Namespace

from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import attention


class FlashAttention(FusedFeature):
    """Attention that never stores the scores."""

    name = "flash-attention"
    flag = "--use-flash-attn"
    patch_sets = (attention.PATCHES,)

    def is_on(self, args: Namespace) -> bool:
        backend = getattr(getattr(args, "attention_backend", None), "name", "auto")
        if backend == "auto":
            return super().is_on(args)
        return backend in ("flash", "fused") or self._flag_given(args)

    def prepare_args(self, args: Namespace) -> None:
        if self.is_on(args):
            attention.drop_dataloader_mask(args)
