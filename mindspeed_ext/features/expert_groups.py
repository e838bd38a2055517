"""Expert groups in a rank order of their own."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.expert_groups import flags
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.expert_groups import expert_order, regenerate
from mindspeed_ext.process_groups.layout import parse_order


class ExpertGroups(Feature):
    name = "expert-groups"
    level = 0  # without its flag, the ranks are Megatron's
    patch_sets = (expert_order.PATCHES, regenerate.PATCHES)

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        if args.expert_parallel_order is not None:
            parse_order(args.expert_parallel_order, "--expert-parallel-order")
