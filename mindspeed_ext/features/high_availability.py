"""Replicas of the optimizer state, from which survivors save when a rank dies."""

from mindspeed_ext.features.base import Feature


class HighAvailability(Feature):
    name = "high-availability"
