"""Level 0: corrections of faults in Megatron itself."""

from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.megatron_fixes import gradients, optimizer_step, sharding
from mindspeed_ext.patching import PatchManager


class MegatronFixes(Feature):
    name = "megatron-fixes"
    level = 0

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for module in (gradients, optimizer_step, sharding):
            module.PATCHES.register(patch_manager)
