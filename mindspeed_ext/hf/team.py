"""The ranks that hold one model, and how they fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from mindspeed_ext.dist_train import state as dist_train
from mindspeed_ext.errors import ConfigError

T = TypeVar("T")


def group() -> Any:
    return dist_train.get_subworld_group() if dist_train.is_running() else dist.group.WORLD


def is_leader() -> bool:
    return dist.get_rank(group()) == 0


def gather(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group())
    dist.all_gather_object(values, value, group())
    return values


def together(what: str, step: Callable[[], T]) -> T:
    """Take a step that does not communicate. If it fails on any rank, raise on all."""
    try:
        result, failure = step(), None
    except Exception as error:
        failure = error
    messages = gather(failure and (str(failure) or type(failure).__name__))
    for rank, message in enumerate(messages):
        if message:
            where = "" if all(messages) else f" (on rank {dist.get_global_rank(group(), rank)})"
            raise ConfigError(f"{what}: {message}{where}") from failure
    return result
