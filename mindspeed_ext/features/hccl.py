"""Each group's HCCL options, from a YAML file, from flags, or sized from the model."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.hccl import flags
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.patches.hccl import options


class HcclOptions(Feature):
    name = "hccl-options"
    level = 0  # Megatron's own options do not work on an NPU
    patch_sets = (options.PATCHES,)

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_option_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        HcclConfig.from_args(args)


class HcclBuffers(Feature):
    name = "hccl-buffers"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_buffer_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        if args.hccl_group_buffer_adaptive:
            JobShape.from_args(args).check_shape()
