"""Attention over a sequence that is split among ranks."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.context_parallel import flags
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.attention import drop_dataloader_mask, is_local
from mindspeed_ext.patches.context_parallel import attention, batches, dropout
from mindspeed_ext.process_groups.schemes import ContextScheme


class ContextParallel(Feature):
    """At every level, since local layers have no other."""

    name = "context-parallel"
    level = 0
    patch_sets = (attention.PATCHES, batches.PATCHES, dropout.PATCHES)

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def prepare_args(self, args: Namespace) -> None:
        if args.context_parallel_size > 1 and is_local(args):
            drop_dataloader_mask(args)

    def validate_args(self, args: Namespace) -> None:
        ContextScheme.of(vars(args))
