"""Level 0: corrections of faults in Megatron itself."""

from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.megatron_fixes import (
    buckets,
    gradients,
    instances,
    losses,
    model_flags,
    mtp,
    optimizer_step,
    recompute,
    residuals,
    router,
    sharding,
    stages,
    store,
    torch_optimizers,
    validation,
    windows,
)
from mindspeed_ext.patching import PatchManager


class MegatronFixes(Feature):
    name = "megatron-fixes"
    level = 0

    def prepare_args(self, args: Namespace) -> None:
        model_flags.refuse_contradictions(args)
        model_flags.drop_single_virtual_stage(args)
        setattr(args, residuals.TAKES_EFFECT, True)

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for module in (
            torch_optimizers,
            windows,
            buckets,
            instances,
            store,
            gradients,
            losses,
            model_flags,
            mtp,
            optimizer_step,
            recompute,
            residuals,
            router,
            sharding,
            stages,
            validation,
        ):
            module.PATCHES.register(patch_manager)
