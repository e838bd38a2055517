"""Checkpoints that resume exactly, and under any layout."""

from mindspeed_ext.features.base import Feature


class Checkpoints(Feature):
    name = "checkpoints"
