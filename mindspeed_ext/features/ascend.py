"""Level 0: what Megatron's own code needs on an NPU."""

from argparse import Namespace

from mindspeed_ext import device
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches import on_npu
from mindspeed_ext.patching import PatchManager


class Ascend(Feature):
    name = "ascend"
    level = 0

    def validate_args(self, args: Namespace) -> None:
        if device.current().name == "npu" and getattr(args, "moe_router_dtype", None) == "fp64":
            raise ConfigError("--moe-router-dtype fp64 would compute in fp32 on an NPU; use fp32")

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        if device.current().name == "npu":
            on_npu.PATCHES.register(patch_manager)
