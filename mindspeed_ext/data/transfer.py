"""Send a worker's small tensors through its pipe. Sharing one costs a connection of its own."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

#: Above this, shared memory is the cheaper way.
SMALL_BYTES = 1 << 20
_IN_NUMPY = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32}


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if not plain or value.is_nested or value.requires_grad or value.dtype not in _IN_NUMPY:
            return NotImplemented
        if value.nbytes > SMALL_BYTES:
            return NotImplemented
        return torch.from_numpy, (value.numpy(force=True),)


@dataclass
class _Parcel:
    """Arrives as the batch itself."""

    batch: Any

    def __reduce__(self) -> Any:
        return pickle.loads, (bytes(_Pickler.dumps(self.batch)),)


@dataclass
class InWorker:
    """The `collate_fn` of a loader that has workers."""

    collate_fn: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is None:
            return self.collate_fn(samples)
        if self.collate_fn is not default_collate:
            return _Parcel(self.collate_fn(samples))
        by_type = {**default_collate_fn_map, torch.Tensor: _stack}
        return _Parcel(collate(samples, collate_fn_map=by_type))


def _stack(tensors: list[torch.Tensor], **options: Any) -> Any:
    """torch's own stacks into new shared memory, which only a large batch will use."""
    if tensors[0].layout is torch.strided and tensors[0].nbytes * len(tensors) <= SMALL_BYTES:
        return torch.stack(tensors)
    return default_collate_fn_map[torch.Tensor](tensors, **options)
