"""Validation within Megatron's training loop."""

from typing import Any

from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import swapped

PATCHES = PatchSet()
_DDP = "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel"
_OFF_AT_FIRST = (
    "The gathering hooks are off until a step does not overflow, "
    "and validating or saving before that step switches them twice."
)


@PATCHES.wrap(f"{_DDP}.enable_forward_pre_hook", reason=_OFF_AT_FIRST)
def enable_hooks_once(original: Call, ddp: Any, *args: Any, **kwargs: Any) -> None:
    if not ddp.remove_forward_pre_hook_handles:
        original(ddp, *args, **kwargs)


@PATCHES.wrap(f"{_DDP}.disable_forward_pre_hook", reason=_OFF_AT_FIRST)
def disable_hooks_once(original: Call, ddp: Any, *args: Any, **kwargs: Any) -> None:
    ddp.enable_forward_pre_hook()  # so that it still gathers the parameters
    original(ddp, *args, **kwargs)


@PATCHES.wrap(
    "megatron.training.training.evaluate",
    reason="`--sft` validation averages means of microbatches that may have no token.",
    since="0.13",
    until="0.21",
)
def average_over_tokens(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import get_args

    call, arguments = bind(original, args, kwargs), get_args()
    if not arguments.sft:
        return original(*args, **kwargs)
    forward = call.arguments["forward_step_func"]

    def forward_with_sft(*args: Any, **kwargs: Any) -> Any:
        with swapped(arguments, sft=True):
            return forward(*args, **kwargs)

    call.arguments["forward_step_func"] = forward_with_sft
    with swapped(arguments, sft=False):
        return original(*call.args, **call.kwargs)
