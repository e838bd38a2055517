"""Replicas of the optimizer state, from which survivors save when a rank dies."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.base import Feature
from mindspeed_ext.high_availability import flags
from mindspeed_ext.patches.high_availability import training
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patching import PatchManager


class HighAvailability(Feature):
    name = "high-availability"
    level = 0
    #: Whether the flag came through Megatron's parser, and so has its training loop.
    _parsed = False

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def prepare_args(self, args: Namespace) -> None:
        if args.enable_high_availability:
            args.optimizer_replica_num = flags.count(vars(args))
            flags.keep_as_instances(args)
            state.layout_for(vars(args), args.world_size)  # instances restrict the rank order
            self._parsed = True

    def validate_args(self, args: Namespace) -> None:
        if args.enable_high_availability and not self._parsed:
            raise ConfigError(
                f"{flags.FLAG} works in Megatron's `pretrain` only: put it on its command line."
            )

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        training.PATCHES.register(patch_manager, when=training.is_on)
