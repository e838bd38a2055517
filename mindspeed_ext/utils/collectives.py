"""Exchange small values between all ranks, and fail on all of them when one fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from mindspeed_ext.errors import ConfigError

T = TypeVar("T")


def collective_error(message: str) -> ConfigError:
    """One that every rank of the default group raises at one point, so they may still talk."""
    error = ConfigError(message)
    vars(error)["is_collective"] = True
    return error


def from_all_ranks(value: T) -> list[T]:
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together(passing_on: bool = False) -> Iterator[None]:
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
    messages = from_all_ranks(None if failure is None else str(failure))
    for rank, message in enumerate(messages):
        if message is not None:
            where = f" (on rank {rank})" if None in messages else ""
            raise collective_error(message + where) from failure
