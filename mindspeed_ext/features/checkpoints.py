"""Checkpoints that resume exactly, and under any layout."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext import device
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.checkpoints import (
    devices,
    incomplete,
    refusals,
    reshardable,
    resharding,
    resuming,
    saving,
    streams,
    vocabulary,
)
from mindspeed_ext.patching import PatchManager

_MODULES = (
    *(saving, refusals, incomplete, resuming, streams),
    *(resharding, reshardable, devices, vocabulary),
)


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
        if device.current().name != "npu":
            devices.OFF_NPU.register(patch_manager)
