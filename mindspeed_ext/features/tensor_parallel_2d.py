"""Linear layers sharded along both dimensions."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.tensor_parallel_2d import hooks
from mindspeed_ext.patching import PatchManager
from mindspeed_ext.process_groups.schemes import TensorScheme
from mindspeed_ext.tensor_parallel_2d import flags


class TensorParallel2D(Feature):
    name = "tp-2d"
    level = 0  # only its flags turn it on

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        TensorScheme.of(vars(args))

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        hooks.PATCHES.register(patch_manager)
