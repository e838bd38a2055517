"""Optimizer state, and gradients, sharded over the data-parallel ranks."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.sharded_optimizer import offload, zero, zero_checkpoints
from mindspeed_ext.patching import PatchManager


class ShardedOptimizer(Feature):
    name = "sharded-optimizer"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        parser.add_argument_group(f"mindspeed_ext: {self.name}").add_argument(
            "--zero-stage",
            type=int,
            default=0,
            help="1: shard the optimizer's state, as --use-distributed-optimizer does. "
            "2: also the gradients, with Megatron-FSDP and its checkpoint format.",
        )

    def prepare_args(self, args: Namespace) -> None:
        self.validate_args(args)
        if args.zero_stage:
            args.use_distributed_optimizer = True
        if args.zero_stage == 2:
            zero.choose_fsdp(args)
        if args.optimizer_cpu_offload and offload.is_ours():
            args.use_precision_aware_optimizer = True

    def validate_args(self, args: Namespace) -> None:
        if args.zero_stage not in (0, 1, 2):
            raise ConfigError(f"--zero-stage is {args.zero_stage!r}, not 0, 1 or 2")

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        zero.GUARD.register(patch_manager, when=lambda: settings.get().zero_stage > 0)
        zero.PATCHES.register(patch_manager, since=changes.MEGATRON_FSDP, when=zero.is_on)
        zero_checkpoints.PATCHES.register(
            patch_manager, since=changes.MEGATRON_FSDP, when=zero.is_in_use
        )
        offload.PATCHES.register(patch_manager, when=offload.is_ours)
