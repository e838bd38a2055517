"""Work on a tensor once, although every layer and every recomputation receives it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")


def once_per_tensor(fn: Callable[..., T]) -> Callable[..., T]:
    """Remember the latest `fn(tensor, *options)` of each storage until it is written or freed.

    Keying on the storage also finds the aliases that activation checkpointing makes.
    """
    latest = WeakIdKeyDictionary()

    @functools.wraps(fn)
    def remembered(tensor: Tensor, *options: Any) -> T:
        if tensor.is_inference():  # Writes to these leave no trace.
            return fn(tensor, *options)
        storage = tensor.untyped_storage()
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        key = view, tensor._version, options
        if storage not in latest or latest[storage][0] != key:
            latest[storage] = key, fn(tensor, *options)
        return latest[storage][1]

    return remembered
