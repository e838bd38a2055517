"""The import line: importing this module installs every feature."""

import warnings
from collections.abc import Mapping
from typing import Any

from mindspeed_ext import device
from mindspeed_ext.errors import ConfigError

device.current()  # before anything imports torch

from mindspeed_ext.manager.mindspeed_compat import MindSpeedRunner  # noqa: E402
from mindspeed_ext.manager.registry import load_features  # noqa: E402
from mindspeed_ext.manager.runner import FeatureRunner  # noqa: E402
from mindspeed_ext.patches import release  # noqa: E402
from mindspeed_ext.patches.compatibility import late_import  # noqa: E402
from mindspeed_ext.patches.frameworks import mindspeed  # noqa: E402
from mindspeed_ext.patching import PatchManager  # noqa: E402

patch_manager = PatchManager(
    "megatron-core", release.version(), optional=("megatron.training",), package="megatron"
)
if mindspeed.is_loaded():
    _runner: FeatureRunner = MindSpeedRunner(load_features(), patch_manager)
else:
    late_import.drop_compilation()
    _runner = FeatureRunner(load_features(), patch_manager)
_runner.install(_runner.defaults())


def repatch(mapping: Mapping[str, Any]) -> None:
    """Set flags, by their argument names, from a framework's configuration.

    Flags that are not given return to what Megatron's command line said, or to their defaults.
    Other keys are tolerated, and the features read those that are Megatron's arguments.
    If it raises, nothing has changed.
    """
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"repatch takes a mapping, such as a dict, not {mapping!r:.60}")
    for doubt in _runner.misspelt(mapping):
        warnings.warn(f"mindspeed_ext: {doubt}", stacklevel=2)
    _runner.repatch(mapping)


def configure(**flags: Any) -> None:
    """`repatch` for a program of your own: a misspelt flag is an error."""
    for doubt in _runner.misspelt(flags):
        raise ConfigError(doubt)
    _runner.repatch(flags, over_command_line=False)
