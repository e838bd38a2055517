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


class Checkpoints(Feature):
    name = "checkpoints"
    level = 0
    patch_sets = (
        loading.PATCHES,
        saving.PATCHES,
        trackers.PATCHES,
        unpickling.PATCHES,
        resharding.PATCHES,
        reshardable.PATCHES,
        tied_output.PATCHES,
        vocabulary.PATCHES,
    )

    def register_args(self, parser: ArgumentParser) -> None:
        parser.add_argument_group("mindspeed_ext checkpoints").add_argument(
            "--dist-ckpt-optim-dp-reshardable",
            action="store_true",
            help="Save the distributed optimizer in Megatron's default format, which gathers "
            "nothing but resumes only under the same TP, PP and EP.",
        )

    def prepare_args(self, args: Namespace) -> None:
        reshardable.make_default(args)
