"""Work that the optimizer's step does twice, or without being asked."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet
from mindspeed_ext.utils.attrs import holding

PATCHES = PatchSet()
_CHAINED = "megatron.core.optimizer.optimizer.ChainedOptimizer"
_TWICE = "With expert parallelism, each of the two optimizers gathers the parameters of both."
#: During a chained step, the model chunks whose parameters are to be gathered at its end.
_to_gather: ContextVar[dict[Any, Callable[..., None]] | None] = ContextVar("gather", default=None)


@PATCHES.wrap(f"{_CHAINED}.step_with_ready_grads", reason=_TWICE, until=changes.SINGLE_PARAM_SYNC)
def gather_once(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> bool:
    if len(optimizer.chained_optimizers) < 2:
        return original(optimizer, *args, **kwargs)
    chunks: dict[Any, Callable[..., None]] = {}
    with holding(_to_gather, chunks):
        success = original(optimizer, *args, **kwargs)
    for chunk, gather in chunks.items():
        gather(chunk)
    return success


@PATCHES.wrap(
    "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel.start_param_sync",
    reason=_TWICE,
    until=changes.SINGLE_PARAM_SYNC,
)
def defer_gather(original: Call, chunk: Any, *args: Any, **kwargs: Any) -> None:
    chunks = _to_gather.get()
    if chunks is None or args or kwargs:
        return original(chunk, *args, **kwargs)
    chunks[chunk] = original


@PATCHES.wrap(
    f"{_CHAINED}.count_zeros",
    reason="Megatron counts the gradients' zeros without `--log-num-zeros-in-grad`.",
    until="0.13",
)
def count_if_asked(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return original(optimizer, *args, **kwargs) if optimizer.config.log_num_zeros_in_grad else None
