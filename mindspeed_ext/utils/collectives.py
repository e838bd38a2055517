"""Exchange small values between all ranks, and fail on all of them when one fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mindspeed_ext.errors import ConfigError

T = TypeVar("T")


def collective_error(message: str) -> ConfigError:
    """One that every rank of the default group raises at one point, so they may still talk."""
    error = ConfigError(message)
    vars(error)["is_collective"] = True
    return error


def from_all_ranks(value: T, group: Any = None) -> list[T]:
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@contextmanager
def failing_together(passing_on: bool = False, group: Any = None) -> Iterator[None]:
    """If the block raises ConfigError on any rank, raise the first such error on all of them.

    No rank may wait in a collective of the block for one that has raised. A block in which smaller
    groups do communicate needs `passing_on`, which takes only a group's `collective_error`.
    """
    failure = None
    try:
        yield
    except ConfigError as error:
        if passing_on and "is_collective" not in vars(error):
            raise
        failure = error
    own = None if failure is None else (str(failure), _rank())
    failures = from_all_ranks(own, group)
    for message, rank in filter(None, failures):
        where = f" (on rank {rank})" if None in failures else ""
        raise collective_error(message + where) from failure


def _rank() -> int:
    import torch.distributed as dist

    return dist.get_rank() if dist.is_initialized() else 0
