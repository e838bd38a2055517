"""The import line: importing this module installs every feature."""

from argparse import Namespace
from typing import Any

from mindspeed_ext import device

device.current()  # before anything imports torch

from mindspeed_ext.features.registry import load_features  # noqa: E402
from mindspeed_ext.features.runner import FeatureRunner  # noqa: E402
from mindspeed_ext.patches import release  # noqa: E402
from mindspeed_ext.patching import PatchManager  # noqa: E402

patch_manager = PatchManager("megatron-core", release.version(), optional=("megatron.training",))
_runner = FeatureRunner(load_features(), patch_manager)
_runner.install(_runner.defaults())


def configure(**flags: Any) -> None:
    """Set flags, by their argument names, in a program that does not use Megatron's parser.

    Flags that are not given return to their defaults.
    """
    _runner.adopt(Namespace(**{**vars(_runner.defaults()), **flags}))
