"""What we know about the groups between `initialize_model_parallel` and their destruction."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.patches import changes, release
from mindspeed_ext.process_groups import flags, schemes
from mindspeed_ext.process_groups.groups import GroupInfo
from mindspeed_ext.process_groups.layout import Layout

MODULE = "megatron.core.parallel_state"
#: Our flags that need a Layout.
LAYOUT_FLAGS = ("expert_parallel_order", "hccl_group_buffer_adaptive", *schemes.DEFAULTS)


@dataclass
class Setup:
    #: None where Megatron adds an axis that Layout lacks, and so works out the ranks itself.
    layout: Layout | None
    config: HcclConfig
    timeout: timedelta
    #: The group names that this release has asked options for.
    names: set[str] = field(default_factory=set)
    #: `pg_options` by group name. HCCL groups copy theirs, so one object serves all of a name.
    options: dict[str, Any] = field(default_factory=dict)
    #: This rank's groups out of the layout's `extra_families`.
    extra: dict[str, GroupInfo] = field(default_factory=dict)
    #: The ProcessGroupCollection that the initializer returns, from Megatron 0.21.
    collection: Any = None
    #: Repeats the last `model_parallel_cuda_manual_seed`, for the expert ranks of the moment.
    seed_again: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Subworld:
    """The part of the world that one sub-model takes."""

    name: str
    first_rank: int
    #: Its own options by group name, which win over the job's.
    options: dict[str, dict[str, Any]]


current: Setup | None = None
#: Set while the initializer makes a sub-model's groups.
subworld: Subworld | None = None
#: This rank's groups out of `create_group`, oldest first, each with its `group_desc`.
created: list[tuple[str | None, Any]] = []


def layout() -> Layout | None:
    return current.layout if current else None


def require_layout(caller: str) -> tuple[Setup, Layout]:
    if current is None:
        raise ConfigError(f"{caller} needs initialize_model_parallel to have been called.")
    if current.layout is None:
        raise ConfigError(f"{caller} does not support encoder pipelines or GTP.")
    return current, current.layout


def layout_for(values: dict[str, Any], world_size: int) -> Layout | None:
    """The layout of this release's flags, or of its initializer's arguments."""
    if flags.other_axes(values):
        return None
    if not release.has(changes.EXPERT_OPTIMIZER_INSTANCES):
        values = {**values, "expert_num_distributed_optimizer_instances": 1}
    return flags.layout_from(values, world_size)
