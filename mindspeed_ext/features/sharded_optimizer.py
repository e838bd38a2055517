"""Optimizer state, and gradients, sharded over the data-parallel ranks."""

from mindspeed_ext.features.base import Feature


class ShardedOptimizer(Feature):
    name = "sharded-optimizer"
