"""Checkpoints that resume exactly, and under any layout."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.checkpoints import (
    loading,
    reshardable,
    resharding,
    saving,
    tied_output,
    trackers,
    unpickling,
    vocabulary,
)
from mindspeed_ext.patching import PatchManager

_MODULES = (loading, saving, trackers, unpickling, resharding, reshardable, tied_output, vocabulary)


class Checkpoints(Feature):
    name = "checkpoints"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        parser.add_argument_group("mindspeed_ext checkpoints").add_argument(
            "--dist-ckpt-optim-dp-reshardable",
            action="store_true",
            help="Save the distributed optimizer in Megatron's default format, which gathers "
            "nothing but resumes only under the same TP, PP and EP.",
        )

    def prepare_args(self, args: Namespace) -> None:
        saving.check_async(args)
        reshardable.make_default(args)

    def validate_args(self, args: Namespace) -> None:
        reshardable.check(args)

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for module in _MODULES:
            module.PATCHES.register(patch_manager)
