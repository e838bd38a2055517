"""Each sub-model with its own layout, on its own ranks or on another's."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.dist_train import flags, state
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.dist_train import (
    arguments,
    colocated,
    groups,
    optimizer,
    samplers,
    schedule,
    training,
)
from mindspeed_ext.patching import PatchManager


class DistTrain(Feature):
    name = "dist-train"

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        flags.read(args)

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        state.config = flags.read(args)
        arguments.PATCHES.register(patch_manager)
        colocated.PATCHES.register(patch_manager, when=colocated.has_colocated)
        for module in (groups, schedule, optimizer, samplers, training):
            module.PATCHES.register(patch_manager, when=state.is_running)
