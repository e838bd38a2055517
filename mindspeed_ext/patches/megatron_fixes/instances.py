"""Count one optimizer instance's gradients, where Megatron 0.12 sums over all of them."""

from typing import Any

from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_OPTIMIZER = "megatron.core.optimizer.optimizer.MegatronOptimizer"


def _instances(optimizer: Any) -> int:
    config = getattr(optimizer, "ddp_config", None)
    return int(config.num_distributed_optimizer_instances) if config else 1


@PATCHES.wrap(
    f"{_OPTIMIZER}.get_main_grads_for_grad_norm",
    reason="With N optimizer instances, the gradient norm is too large by the root of N.",
    until=changes.INSTANCE_GRAD_STATS,
)
def first_instance_only(original: Call, self: Any, *args: Any, **kwargs: Any) -> list[Any]:
    if _instances(self) > 1 and self.distributed_optimizer_instance_id:
        return []
    return original(self, *args, **kwargs)


@PATCHES.wrap(
    f"{_OPTIMIZER}.count_zeros",
    reason="With N optimizer instances, each zero gradient is counted N times.",
    until=changes.INSTANCE_GRAD_STATS,
)
def count_zeros_once(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    return original(self, *args, **kwargs) // _instances(self)
