"""Stock Megatron on the present device, without NVIDIA's libraries."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext import device
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.compatibility import (
    datasets,
    imports,
    kernels,
    norms,
    nvidia_flags,
    on_cpu,
    on_npu,
    private_names,
    without_te,
)
from mindspeed_ext.patching import PatchManager

LEVELS = (0, 1, 2)


class Compatibility(Feature):
    name = "compatibility"
    level = 0

    def register_args(self, parser: ArgumentParser) -> None:
        parser.add_argument_group("mindspeed_ext").add_argument(
            "--optimization-level",
            type=int,
            choices=LEVELS,
            default=2,
            help="1 turns on the fused operators; 2 also allows --dist-train. The rest works at 0.",
        )

    def prepare_args(self, args: Namespace) -> None:
        changes = nvidia_flags.choose_kernels(args)
        if args.rank == 0:
            summary = "".join(f", {name}={value}" for name, value in changes.items())
            print(f"> mindspeed_ext: device={device.current().name}{summary}", flush=True)

    def validate_args(self, args: Namespace) -> None:
        if args.optimization_level not in LEVELS:
            raise ConfigError(f"--optimization-level is {args.optimization_level!r}, not 0, 1 or 2")

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for patch_set in device.current().patches:
            patch_set.register(patch_manager)
        for module in (imports, private_names, datasets, kernels, norms, without_te):
            module.PATCHES.register(patch_manager)
        if device.current().name == "cpu":
            on_cpu.PATCHES.register(patch_manager)


class Ascend(Feature):
    name = "ascend"
    level = 0

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        if device.current().name == "npu":
            on_npu.PATCHES.register(patch_manager)
