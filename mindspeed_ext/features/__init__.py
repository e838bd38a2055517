"""Features: each owns some flags, their validation and the patches that serve them."""

from mindspeed_ext.features.base import Feature

__all__ = ["Feature"]
