"""Attention over a sequence that is split among ranks."""

from mindspeed_ext.features.base import Feature


class ContextParallel(Feature):
    name = "context-parallel"
