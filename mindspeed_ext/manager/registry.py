"""The list of features: ours, then those of other packages."""

from importlib.metadata import entry_points

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features import fused_ops
from mindspeed_ext.features.agreement import Agreement
from mindspeed_ext.features.base import Feature
from mindspeed_ext.features.checkpoints import Checkpoints
from mindspeed_ext.features.compatibility import Ascend, Compatibility
from mindspeed_ext.features.context_parallel import ContextParallel
from mindspeed_ext.features.dist_train import DistTrain
from mindspeed_ext.features.documents import DocumentMasking
from mindspeed_ext.features.expert_groups import ExpertGroups
from mindspeed_ext.features.frameworks import Frameworks
from mindspeed_ext.features.hccl import HcclBuffers, HcclOptions
from mindspeed_ext.features.high_availability import HighAvailability
from mindspeed_ext.features.megatron_fixes import MegatronFixes
from mindspeed_ext.features.process_groups import ProcessGroups
from mindspeed_ext.features.sharded_optimizer import ShardedOptimizer
from mindspeed_ext.features.tensor_parallel_2d import TensorParallel2D

ENTRY_POINT_GROUP = "mindspeed_ext.features"

BUILT_IN: list[type[Feature]] = [
    Compatibility,
    MegatronFixes,
    Agreement,
    Ascend,
    Frameworks,
    fused_ops.FlashAttention,
    fused_ops.FusedRMSNorm,
    fused_ops.FusedSwiGLU,
    fused_ops.FusedRope,
    fused_ops.FusedExperts,
    fused_ops.FusedLoss,
    fused_ops.FusedAdamW,
    fused_ops.FewerSyncs,
    fused_ops.CpuTuning,
    DocumentMasking,
    ContextParallel,
    TensorParallel2D,
    ProcessGroups,
    ExpertGroups,
    HcclOptions,
    HcclBuffers,
    ShardedOptimizer,
    Checkpoints,
    DistTrain,
    HighAvailability,
]


def load_features() -> list[Feature]:
    """Built-in features in the order above, then entry points by name."""
    features = {cls.name: cls() for cls in BUILT_IN}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        source = f"entry point '{entry.name} = {entry.value}' of {ENTRY_POINT_GROUP}"
        try:
            cls = entry.load()
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"{source} cannot be loaded: {error}") from error
        if not (isinstance(cls, type) and issubclass(cls, Feature) and hasattr(cls, "name")):
            raise ConfigError(f"{source} must be a subclass of Feature with a `name`")
        if cls.name in features:
            raise ConfigError(f"{source} is named '{cls.name}', like another feature")
        features[cls.name] = cls()
    return list(features.values())
