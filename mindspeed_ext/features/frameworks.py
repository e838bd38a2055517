"""Level 0: what programs that drive `megatron.core` by themselves need."""

from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.frameworks import mindspeed, te_specs, vision
from mindspeed_ext.patching import PatchManager


class Frameworks(Feature):
    name = "frameworks"
    level = 0

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for module in (mindspeed, te_specs, vision):
            module.PATCHES.register(patch_manager)
