"""Tell every stage where the documents of its microbatches end.

Only the first stage's first TP rank is sure to read the data. It reads a step's microbatches ahead,
and broadcasts their bounds once. Bounds are cumulative lengths over the samples of a microbatch,
laid end to end, and stay on the host.
"""

from collections import Counter, deque
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext import device
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.transfer import upload
from mindspeed_ext.patches.documents import batches
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import holding

PATCHES = PatchSet()
_SCHEDULES = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")

#: Those of the microbatch whose forward step is running. Empty if its batch does not say.
bounds: ContextVar[list[int] | None] = ContextVar("bounds", default=None)


@PATCHES.wrap(
    *(f"megatron.core.pipeline_parallel.schedules.forward_backward_{name}" for name in _SCHEDULES),
    reason="Stages that read no data do not know where documents end.",
    when=batches.has_bounds,
)
def schedule(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given, data = call.arguments, call.arguments["data_iterator"]
    by_chunk = isinstance(data, list)
    given["forward_step_func"], first = with_bounds(
        given["forward_step_func"], data[0] if by_chunk else data, given["num_microbatches"]
    )
    given["data_iterator"] = [first, *data[1:]] if by_chunk else first
    return original(*call.args, **call.kwargs)


def with_bounds(step: Call, data: Any, count: int) -> tuple[Call, Any]:
    """A forward step that sets `bounds`, and the first chunk's iterator, for `count` microbatches.

    All ranks of a model's replica call this together.
    """
    if not batches.has_bounds():
        return step, data
    groups, found = _groups(), []
    if data is not None and not any(group.rank() for group in groups):
        data = _ReadAhead(data, count)
        found = [batches.bounds_of(batch) for batch in data.waiting]
    for group in groups:
        found = _broadcast(found, count, group)
    begun = Counter[int]()

    def bounded(iterator: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
        number = begun[id(chunk)]
        begun[id(chunk)] += 1
        with holding(bounds, found[number]):
            result = step(iterator, chunk, *args, **kwargs)
        if found[number] and isinstance(iterator, _ReadAhead) and iterator.taken != number + 1:
            raise ConfigError("to keep documents apart, a forward step must read exactly one batch")
        return result

    return bounded, data


class _ReadAhead(Iterator[Any]):
    def __init__(self, data: Iterator[Any], count: int) -> None:
        self.data, self.waiting, self.taken = data, deque([next(data) for _ in range(count)]), 0

    def __next__(self) -> Any:
        self.taken += 1
        return self.waiting.popleft() if self.waiting else next(self.data)


def _groups() -> list[Any]:
    """Broadcasts in these, one after another, reach the ranks that work on the same samples."""
    from megatron.core import parallel_state

    both = parallel_state.get_model_parallel_group()
    tp = parallel_state.get_tensor_model_parallel_group()
    pp = parallel_state.get_pipeline_model_parallel_group()
    # Under GTP the model-parallel group also spans other samples.
    return [both] if both.size() <= tp.size() * pp.size() else [tp, pp]


def _broadcast(rows: list[list[int]], count: int, group: Any) -> list[list[int]]:
    """The `count` rows of the group's first rank. If it has none, they are empty."""
    rows = rows or [[] for _ in range(count)]
    if group.size() == 1:
        return rows

    def from_first(values: list[int]) -> list[int]:
        message = upload(values, device.current().name, torch.int32)
        dist.broadcast(message, dist.get_global_rank(group, 0), group=group)
        return message.tolist() if group.rank() else values

    sizes = from_first([len(row) for row in rows])
    if not any(sizes):
        return [[] for _ in sizes]
    flat = iter(from_first([0] * sum(sizes) if group.rank() else list(chain(*rows))))
    return [list(islice(flat, size)) for size in sizes]
