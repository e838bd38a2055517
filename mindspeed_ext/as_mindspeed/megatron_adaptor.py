"""What `import mindspeed.megatron_adaptor` finds after `import mindspeed_ext.as_mindspeed`."""

import warnings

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
