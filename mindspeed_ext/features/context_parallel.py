"""Attention over a sequence that is split among ranks."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.context_parallel import flags
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.attention import drop_dataloader_mask, is_local
from mindspeed_ext.patches.context_parallel import attention, batches, dropout, limits
from mindspeed_ext.patching import PatchManager
from mindspeed_ext.process_groups.schemes import ContextScheme


class ContextParallel(Feature):
    """At every level, since local layers have no other."""

    name = "context-parallel"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def prepare_args(self, args: Namespace) -> None:
        limits.check_args(args)
        if args.context_parallel_size > 1 and is_local(args):
            drop_dataloader_mask(args)

    def validate_args(self, args: Namespace) -> None:
        ContextScheme.of(vars(args))

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for module in (attention, batches, dropout):
            module.PATCHES.register(patch_manager)
