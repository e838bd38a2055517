"""The distributed optimizer's fully reshardable format."""

from argparse import Namespace
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import swapped

PATCHES = PatchSet()
_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"
_TYPE = "distrib_optim_sharding_type"


def make_default(args: Namespace) -> None:
    """megatron-core 0.12's own default is fully reshardable."""
    if not args.dist_ckpt_optim_dp_reshardable:
        suitable = args.ckpt_format == "torch_dist" and args.non_persistent_ckpt_type != "local"
        if suitable and args.optimizer == "adam" and release.has(changes.OPTIMIZER_FORMATS):
            args.dist_ckpt_optim_fully_reshardable = True


@PATCHES.wrap(
    f"{_OPTIMIZER}.sharded_state_dict",
    reason="Given no format, the optimizer picks one that these releases cannot write.",
    since="0.16",
)
def default_to_reshardable(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    usual = "dp" if settings.get().dist_ckpt_optim_dp_reshardable else "fully"
    call.arguments["metadata"] = {
        _TYPE: f"{usual}_reshardable",
        **(call.arguments["metadata"] or {}),
    }
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    f"{_OPTIMIZER}.sharded_param_state_fully_reshardable",
    reason="Unpadded state is cut at padded offsets, which corrupts all but the first bucket.",
    since="0.15",
    until="0.20",
)
def shard_at_unpadded_offsets(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        for buffer in self.buffers:
            undo.enter_context(swapped(buffer, param_index_map=_without_padding(buffer)))
        return original(self, *args, **kwargs)


def _without_padding(buffer: Any) -> dict[Any, tuple[int, int, int]]:
    padding = (bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets)
    before = list(accumulate(padding, initial=0))
    return {
        parameter: (start - before[bucket], end - before[bucket], bucket)
        for parameter, (start, end, bucket) in buffer.param_index_map.items()
    }
