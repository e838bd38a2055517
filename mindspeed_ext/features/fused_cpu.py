"""The feature that tunes the fused path for a CPU."""

from argparse import Namespace

from mindspeed_ext import device
from mindspeed_ext.features.fused_base import FusedFeature
from mindspeed_ext.patches.fused import cpu
from mindspeed_ext.patching import PatchManager


class CpuTuning(FusedFeature):
    """Reuse freed memory, and multiply in fp32 where half precision is emulated."""

    name = "cpu-tuning"
    patch_sets = (cpu.PATCHES,)

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        if device.current().name == "cpu":
            super().register_patches(patch_manager, args)
