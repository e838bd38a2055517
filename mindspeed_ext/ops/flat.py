"""Treat tensors that are neighbours in memory as one, so that one kernel serves them all.

Megatron keeps all gradients in a few buffers. With the optimizer's state laid out likewise, a step
costs a few launches for each layer, however many parameters the layer has.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

#: The most elements in a run of several tensors. It bounds the memory that laying one out takes,
#: and on a CPU the rounding error of a norm, which is summed in one pass there.
_RUN_ELEMENTS = 1 << 26
_CPU_RUN_ELEMENTS = 1 << 20
#: Copying a tensor below this size costs less than a launch of its own.
SMALL = 1 << 16


def _limit(tensor: Tensor) -> int:
    return _CPU_RUN_ELEMENTS if tensor.is_cpu else _RUN_ELEMENTS


def _follows(first: Tensor, second: Tensor) -> bool:
    return (
        first.data_ptr() + first.nbytes == second.data_ptr()
        and first.dtype == second.dtype
        and first.is_contiguous()
        and second.is_contiguous()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    )


def _is_one_stretch(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].is_contiguous() and all(map(_follows, tensors, tensors[1:]))


def runs(*columns: Sequence[Tensor], keys: Sequence[Hashable] | None = None) -> list[list[int]]:
    """Group the rows of `columns`, so that within a run each column is one stretch of memory.

    Rows with different `keys` stay apart. Each run is in the order of its addresses.
    """
    lead = columns[0]
    found: list[list[int]] = []
    size = 0
    for row in sorted(range(len(lead)), key=lambda row: lead[row].data_ptr()):
        size += lead[row].numel()
        if found and size <= _limit(lead[row]):
            last = found[-1][-1]
            alike = keys is None or keys[last] == keys[row]
            if alike and all(_follows(column[last], column[row]) for column in columns):
                found[-1].append(row)
                continue
        found.append([row])
        size = lead[row].numel()
    return sorted(found, key=min)  # The order of sums must not depend on the allocator.


def join(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' elements in one dimension: a view if they are neighbours, otherwise a copy."""
    if _is_one_stretch(tensors):
        return tensors[0].detach().as_strided((sum(map(Tensor.numel, tensors)),), (1,))
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def take(column: Sequence[Tensor], run: list[int]) -> Tensor:
    """One tensor for a run's rows. A run of one row keeps its shape and strides."""
    return column[run[0]].detach() if len(run) == 1 else join([column[row] for row in run])


def coalesce(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same elements in fewer, longer views."""
    return [take(tensors, run) for run in runs(tensors)]


def split_like(whole: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = whole.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def lay_out_like(model: Sequence[Tensor], columns: Iterable[Sequence[Tensor]]) -> None:
    """Make neighbours in `columns` of the rows that are neighbours in `model`, and of small rows.

    Each tensor keeps its identity and its values. One that shares memory stays where it is.
    """
    groups = _groups(model)
    for column in columns:
        for group in groups:
            tensors = [column[row] for row in group]
            if all(map(_can_move, tensors)):
                for tensor, part in zip(tensors, split_like(join(tensors), tensors), strict=True):
                    tensor.data = part


def _groups(model: Sequence[Tensor]) -> list[list[int]]:
    groups: list[list[int]] = []
    small: dict[Hashable, list[int]] = defaultdict(list)
    for run in runs(model):
        if sum(model[row].numel() for row in run) < SMALL:
            small[model[run[0]].dtype, model[run[0]].device].extend(run)
        else:
            groups.append(run)
    for rows in small.values():
        count = max(_limit(model[rows[0]]) // SMALL, 1)
        groups += [rows[start : start + count] for start in range(0, len(rows), count)]
    return [group for group in groups if len(group) > 1]


def _can_move(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def widen(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor in fp32. Neighbours stay neighbours."""
    wide = list(tensors)
    for run in runs(tensors):
        narrow = [tensors[row] for row in run]
        for row, part in zip(run, split_like(join(narrow).float(), narrow), strict=True):
            wide[row] = part
    return wide


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, which may have another dtype."""
    for run in runs(sources, keys=[target.dtype for target in targets]):
        parts = [targets[row].detach() for row in run]
        if len(run) == 1 or _is_one_stretch(parts):
            take(targets, run).copy_(take(sources, run))
        else:
            torch._foreach_copy_(parts, split_like(take(sources, run).to(parts[0].dtype), parts))
