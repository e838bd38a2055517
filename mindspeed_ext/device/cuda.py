"""CUDA, which Megatron is written for and which needs no patch."""

import torch

from mindspeed_ext.device import Device
from mindspeed_ext.errors import ConfigError


def load() -> Device:
    if not torch.cuda.is_available():
        why = "finds no GPU" if torch.version.cuda else "is built without CUDA"
        raise ConfigError(f"the device is cuda, but torch {torch.__version__} {why}")
    return Device("cuda", "nccl")
