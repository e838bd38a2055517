"""The gradient norm and clipping, on stretches of the gradients' buffers."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_ext.ops import flat
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_CLIP = "megatron.core.optimizer.clip_grads"


def _are_plain(grads: Any) -> bool:
    """Those of FSDP are DTensors, and need sums over further groups."""
    return isinstance(grads, list) and all(type(grad) is Tensor for grad in grads)


@PATCHES.wrap(
    f"{_CLIP}.get_grad_norm_fp32",
    reason="Without Transformer Engine or apex, the host waits for each parameter's norm.",
)
def grad_norm(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    grads = given["grads_for_norm"]
    if given["norm_type"] != 2 or not _are_plain(grads):
        return original(*args, **kwargs)
    if grads:
        norms = torch._foreach_norm(flat.coalesce(grads), 2, dtype=torch.float32)
        squared = torch.stack(norms).square_().sum(0, keepdim=True)
    else:
        squared = torch.zeros(1, device="cuda")
    dist.all_reduce(squared, group=given["grad_stats_parallel_group"])
    return squared.item() ** 0.5


@PATCHES.wrap(
    f"{_CLIP}.clip_grad_by_total_norm_fp32",
    reason="Without Transformer Engine or apex, each gradient is scaled into a copy and back.",
)
def clip(original: Call, *args: Any, **kwargs: Any) -> None:
    given = bind(original, args, kwargs).arguments
    name = "decoupled_grad" if given["use_decoupled_grad"] else "grad"
    grads = [g for param in given["parameters"] if (g := getattr(param, name, None)) is not None]
    if not (_are_plain(grads) and isinstance(given["total_norm"], float)):
        return original(*args, **kwargs)
    factor = given["max_norm"] / (given["total_norm"] + 1e-6)
    if factor < 1 and grads:
        torch._foreach_mul_(flat.coalesce(grads), factor)
