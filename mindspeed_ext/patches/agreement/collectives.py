"""Add the group and its ranks to the error of a collective that fails or times out."""

import re
import weakref
from typing import Any

import torch.distributed as dist

from mindspeed_ext.patching import Call, PatchSet
from mindspeed_ext.process_groups.summary import name_ranks

PATCHES = PatchSet()
_REASON = "The error of a collective that times out does not say in which group."
#: The methods that return a `Work`, in which torch.distributed's functions end.
_COLLECTIVES = [
    f"torch.distributed.ProcessGroup.{name}"
    for name, method in vars(dist.ProcessGroup).items()
    if re.search(r"-> \S*\bWork$", method.__doc__ or "", re.MULTILINE)
]
_groups: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


@PATCHES.wrap(*_COLLECTIVES, reason=_REASON)
def name_group_at_start(original: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        work = original(group, *args, **kwargs)
    except RuntimeError as error:  # HCCL connects here, at a group's first collective
        _name(group, error)
        raise
    if work is not None:
        _groups[work] = weakref.ref(group)
    return work


@PATCHES.wrap("torch.distributed.Work.wait", reason=_REASON)
def name_group_at_wait(original: Call, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(work, *args, **kwargs)
    except RuntimeError as error:
        if group := _groups.get(work):
            _name(group(), error)
        raise


def _name(group: Any, error: RuntimeError) -> None:
    """In the message itself: Python 3.10 has no notes, and launchers keep only the message."""
    if ranks := list(dist.distributed_c10d._world.pg_group_ranks.get(group, ())):
        name = "the world" if group.group_desc == "default_pg" else group.group_desc
        error.args = (
            f"{error}\nThis was on rank {ranks[group.rank()]}, in the group {name}, "
            f"of {name_ranks(ranks)}.",
        )
