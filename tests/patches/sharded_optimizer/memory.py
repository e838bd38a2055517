"""The memory that gradients and optimizer state take on this rank, read from their storage."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from mindspeed_ext.patches.sharded_optimizer import gathering


def _storages(tensors: Iterable[Any]) -> dict[int, int]:
    local = gathering.local(tensors)
    storages = (tensor.untyped_storage() for tensor in local if tensor is not None)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _gradients(model: Any) -> Iterator[Tensor | None]:
    if not gathering.is_fsdp(model):
        yield from (param.main_grad for param in model.parameters())
        return
    for group in model.param_and_grad_buffer.parameter_groups:
        buffer = group.main_grad_buffer
        yield buffer.data
        yield from (bucket.data for bucket in buffer.temporary_bucket_allocator.buckets.values())
        yield from (getattr(param, "main_grad", None) for param in group.params)


@contextlib.contextmanager
def watching_gradients(model: Any) -> Iterator[list[int]]:
    """Lists the bytes in DDP's or FSDP's buffers as each gradient arrives, and at the end."""
    seen: list[int] = []

    def look(*_: Any) -> None:
        seen.append(sum(_storages(_gradients(model)).values()))

    with contextlib.ExitStack() as hooks:
        for param in _weights(model):
            hooks.enter_context(param.register_post_accumulate_grad_hook(look))
        yield seen
    look()


def _weights(model: Any) -> list[Any]:
    return [getattr(param, "orig_param", param) for param in model.parameters()]


def optimizer_bytes(optimizer: Any, model: Any) -> int:
    """Moments, and the weights that the optimizer keeps beside the model's."""
    tensors = []
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for param, state in part.optimizer.state.items():
            tensors += [param, *state.values()]
    weights = _storages(_weights(model))
    return sum(size for address, size in _storages(tensors).items() if address not in weights)
