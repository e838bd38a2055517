"""Process groups from one checked layout, in which experts may have their own rank order."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.parallel import flags, schemes
from mindspeed_ext.parallel.layout import parse_order
from mindspeed_ext.patches.groups import expert_order, lifetime, regenerate, state
from mindspeed_ext.patching import PatchManager


class ExpertGroups(Feature):
    name = "expert-groups"
    level = 0  # without its flag, the ranks are Megatron's

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def prepare_args(self, args: Namespace) -> None:
        # Before Megatron's own checks, which give no arithmetic.
        if layout := state.layout_for(vars(args), args.world_size):
            flags.check_job(layout, args)

    def validate_args(self, args: Namespace) -> None:
        if args.expert_parallel_order is not None:
            parse_order(args.expert_parallel_order, "--expert-parallel-order")
        schemes.ContextScheme.of(vars(args))
        schemes.TensorScheme.of(vars(args))

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for module in (lifetime, expert_order, regenerate):
            module.PATCHES.register(patch_manager)
