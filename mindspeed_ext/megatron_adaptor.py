"""The import line: importing this module installs every feature."""

import difflib
from argparse import Namespace
from typing import Any

from mindspeed_ext import device
from mindspeed_ext.errors import ConfigError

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

    Flags that are not given return to their defaults. Megatron's arguments may be given too,
    for the features that read them.
    """
    ours = vars(_runner.defaults())
    for name in flags.keys() - ours.keys():
        if close := difflib.get_close_matches(name, ours, n=1, cutoff=0.9):
            raise ConfigError(f"there is no flag {name}; did you mean {close[0]}?")
    _runner.adopt(Namespace(**{**ours, **flags}))
