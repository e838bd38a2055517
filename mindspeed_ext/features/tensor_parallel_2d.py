"""Linear layers sharded along both dimensions. The flags are the layout's: parallel/schemes.py."""

from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.tensor_2d import hooks
from mindspeed_ext.patching import PatchManager


class TensorParallel2D(Feature):
    name = "tp-2d"
    level = 0  # only its flags turn it on

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        hooks.PATCHES.register(patch_manager)
