"""The memory that gradients and optimizer state take on this rank, read from their storage."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from mindspeed_ext.patches.sharded import gathering


def _storages(tensors: Iterable[Any]) -> dict[int, int]:
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    storages = (tensor.untyped_storage() for tensor in local if tensor is not None)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _gradients(model: Any) -> Iterator[Tensor | None]:
    if not gathering.is_fsdp(model):
        yield from (tensor for p in model.parameters() for tensor in (p.grad, p.main_grad))
        return
    for group in model.param_and_grad_buffer.parameter_groups:
        buffer = group.main_grad_buffer
        yield buffer.data
        yield from (bucket.data for bucket in buffer.temporary_bucket_allocator.buckets.values())
        for param in group.params:
            yield from (param.grad, getattr(param, "main_grad", None))


def gradient_bytes(model: Any) -> int:
    """Of a model in DDP or FSDP, at this moment."""
    return sum(_storages(_gradients(model)).values())


def optimizer_bytes(optimizer: Any, model: Any) -> int:
    """Moments, and the weights that the optimizer keeps beside the model's."""
    tensors = []
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for param, state in part.optimizer.state.items():
            tensors += [param, *state.values()]
    weights = _storages(getattr(param, "orig_param", param) for param in model.parameters())
    return sum(size for address, size in _storages(tensors).items() if address not in weights)
