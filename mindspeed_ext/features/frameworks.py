"""Level 0: what programs that drive `megatron.core` by themselves need."""

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.frameworks import mindspeed, te_specs, vision


class Frameworks(Feature):
    name = "frameworks"
    level = 0
    patch_sets = (mindspeed.PATCHES, te_specs.PATCHES, vision.PATCHES)
