"""Level 0: ranks compare their settings, and a collective's error names its group."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext import device
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.agreement import collectives, start_up
from mindspeed_ext.patching import PatchManager


class Agreement(Feature):
    name = "agreement"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        parser.add_argument_group("mindspeed_ext start-up").add_argument(
            "--rank-specific-args",
            nargs="+",
            metavar="NAME",
            help="Arguments that are meant to differ between ranks, such as recompute_num_layers. "
            "The ranks compare the others at start-up.",
        )

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        if not start_up.own_flags:  # at import, `args` holds the features' flags alone
            start_up.own_flags = list(vars(args))
        start_up.PATCHES.register(patch_manager)
        if device.current().name != "cuda":  # NCCL's watchdog names the group
            collectives.PATCHES.register(patch_manager)
