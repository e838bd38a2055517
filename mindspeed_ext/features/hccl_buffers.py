"""HCCL buffers sized from the model. The sizes reach the groups with their other options."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.hccl import flags
from mindspeed_ext.hccl.job import Job


class HcclBuffers(Feature):
    name = "hccl-buffers"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_buffer_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        if args.hccl_group_buffer_adaptive:
            Job.from_args(args).check_shape()
