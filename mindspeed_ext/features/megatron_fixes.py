"""Level 0: corrections of faults in Megatron itself."""

import importlib
import pkgutil
from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches import megatron_fixes
from mindspeed_ext.patches.megatron_fixes import model_flags, residuals


class MegatronFixes(Feature):
    name = "megatron-fixes"
    level = 0
    #: Those of every module in the package.
    patch_sets = tuple(
        importlib.import_module(f"{megatron_fixes.__name__}.{module.name}").PATCHES
        for module in pkgutil.iter_modules(megatron_fixes.__path__)
    )

    def prepare_args(self, args: Namespace) -> None:
        model_flags.drop_single_virtual_stage(args)
        setattr(args, residuals.TAKES_EFFECT, True)
