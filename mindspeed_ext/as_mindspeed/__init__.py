"""Importing this makes `mindspeed.megatron_adaptor` mean our adaptor, for unedited frameworks.

It imports nothing else: verl loads it in every process, those without a device included.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec

from mindspeed_ext.errors import ConfigError

if found := importlib.util.find_spec("mindspeed"):
    raise ConfigError(
        "mindspeed_ext.as_mindspeed stands in for MindSpeed, which is installed "
        f"({found.origin or found.submodule_search_locations}). Uninstall it, or run beside it: "
        "import mindspeed.megatron_adaptor and then mindspeed_ext.megatron_adaptor."
    )

_spec = ModuleSpec("mindspeed", None)
_spec.submodule_search_locations = list(__path__)
sys.modules["mindspeed"] = importlib.util.module_from_spec(_spec)
