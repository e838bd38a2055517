"""The ranks that hold one model, and how they fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from mindspeed_ext.dist_train import state as dist_train
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.collectives import failing_together, from_all_ranks

T = TypeVar("T")


def group() -> Any:
    return dist_train.get_subworld_group() if dist_train.is_running() else dist.group.WORLD


def is_leader() -> bool:
    return dist.get_rank(group()) == 0


def gather(value: T) -> list[T]:
    return from_all_ranks(value, group())


def together(what: str, step: Callable[[], T]) -> T:
    """Take a step that does not communicate. If it fails on any rank, raise on all."""
    with failing_together(group=group()):
        try:
            return step()
        except Exception as error:
            raise ConfigError(f"{what}: {str(error) or type(error).__name__}") from error
