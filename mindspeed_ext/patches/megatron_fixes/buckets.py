"""The padding of the distributed optimizer's buckets."""

import math
from types import SimpleNamespace
from typing import Any

from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.distributed.param_and_grad_buffer._ParamAndGradBuffer.__init__",
    reason="A tied embedding can start inside the padding of the bucket before its own.",
    until="0.13",
)
def align_tied_embedding(original: Call, *args: Any, **kwargs: Any) -> None:
    """It is moved past the padding only if the group's size does not divide its offset.

    So the buffer is laid out for a group as large as the buckets' alignment, which stays the same.
    """
    call = bind(original, args, kwargs)
    given = call.arguments
    buffer, group, config = given["self"], given["data_parallel_group"], given["ddp_config"]
    tied = any(getattr(param, "shared_embedding", False) for param in given["params"])
    if not (tied and config.use_distributed_optimizer):
        return original(*args, **kwargs)
    alignment = math.lcm(group.size(), 2**16 if config.pad_buckets_for_high_nccl_busbw else 128)
    given["data_parallel_group"] = SimpleNamespace(size=lambda: alignment)
    original(*call.args, **call.kwargs)
    buffer.data_parallel_group, buffer.data_parallel_world_size = group, group.size()
