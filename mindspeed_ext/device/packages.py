"""NVIDIA's libraries."""

import importlib.util

from mindspeed_ext import device


def usable(package: str) -> bool:
    """Whether a CUDA-only package is installed and the device is CUDA."""
    return device.current().name == "cuda" and importlib.util.find_spec(package) is not None
