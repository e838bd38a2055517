"""Process groups from one checked layout."""

from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.process_groups import lifetime, state
from mindspeed_ext.process_groups import flags


class ProcessGroups(Feature):
    name = "process-groups"
    level = 0
    patch_sets = (lifetime.PATCHES,)

    def prepare_args(self, args: Namespace) -> None:
        # Before Megatron's own checks, which give no arithmetic.
        if layout := state.layout_for(vars(args), args.world_size):
            flags.check_job(layout, args)
