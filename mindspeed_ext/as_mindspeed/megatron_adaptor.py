"""What `import mindspeed.megatron_adaptor` finds after `import mindspeed_ext.as_mindspeed`."""

import logging
import sys
import warnings
from pathlib import Path

from mindspeed_ext import device
from mindspeed_ext.errors import ConfigError

try:
    device.current()
except ConfigError as error:
    # Ray hides the devices from verl's driver, which imports the engines but builds none.
    warnings.warn(f"mindspeed_ext is not loaded in this process: {error}", stacklevel=1)
    raise ImportError(str(error)) from error

from mindspeed_ext.megatron_adaptor import repatch

__all__ = ["repatch"]

if verl := sys.modules.get("verl"):
    # For every microbatch it offers MindSpeed the packed lengths, which we read from Megatron,
    # and warns that nobody took them. Its loggers are named after their files.
    logging.getLogger(str(Path(verl.__path__[0], "models", "mcore", "util.py"))).addFilter(
        lambda record: not str(record.msg).startswith("Could not import mindspeed modules")
    )
