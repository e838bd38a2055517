"""Linear layers sharded along both dimensions."""

from mindspeed_ext.features.base import Feature


class TensorParallel2D(Feature):
    name = "tp-2d"
