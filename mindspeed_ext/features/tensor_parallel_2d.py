"""Linear layers sharded along both dimensions."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.tensor_parallel_2d import hooks
from mindspeed_ext.process_groups.schemes import TensorScheme
from mindspeed_ext.tensor_parallel_2d import flags


class TensorParallel2D(Feature):
    name = "tp-2d"
    level = 0  # only its flags turn it on
    patch_sets = (hooks.PATCHES,)

    def register_args(self, parser: ArgumentParser) -> None:
        flags.add_flags(parser)

    def validate_args(self, args: Namespace) -> None:
        TensorScheme.of(vars(args))
