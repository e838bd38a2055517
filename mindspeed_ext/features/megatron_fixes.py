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


class MegatronFixes(Feature):
    name = "megatron-fixes"
    level = 0
    patch_sets = (
        torch_optimizers.PATCHES,
        windows.PATCHES,
        buckets.PATCHES,
        instances.PATCHES,
        store.PATCHES,
        gradients.PATCHES,
        losses.PATCHES,
        model_flags.PATCHES,
        mtp.PATCHES,
        optimizer_step.PATCHES,
        recompute.PATCHES,
        residuals.PATCHES,
        router.PATCHES,
        sharding.PATCHES,
        stages.PATCHES,
        validation.PATCHES,
    )

    def prepare_args(self, args: Namespace) -> None:
        model_flags.drop_single_virtual_stage(args)
        setattr(args, residuals.TAKES_EFFECT, True)
