"""What this rank knows of the job, and the questions that user code may ask."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import replacing
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.placement import Placement, Stage
from mindspeed_ext.errors import ConfigError


@dataclass
class Session:
    """Exists while Megatron's groups do."""

    placement: Placement
    rank: int
    #: The ranks of this rank's sub-models.
    group: Any
    #: The ranks of all sub-models that train.
    trained_group: Any
    #: The sub-model in use: the owner, but inside `use`.
    model: SubModel
    #: Gives Megatron's globals from the sub-model of the first name to that of the second.
    switch: Callable[[str, str], None]
    pipeline: Any = None
    #: What the current microbatch received, during its forward step.
    inputs: dict[str, Any] = field(default_factory=dict)
    has_stepped: bool = False
    #: Whether the training sets so far had a cost by sample.
    balanced: set[bool] = field(default_factory=set)
    #: Those of colocated models, until their owner's is made.
    optimizers: dict[str, Any] = field(default_factory=dict)
    #: By name, what `pretrain` would hold of each colocated model, if it knew of them.
    colocated_models: dict[str, Any] = field(default_factory=dict)
    #: By name, the iteration and the consumed samples that each local sub-model has loaded.
    progress: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def local_models(self) -> list[SubModel]:
        return self.placement.config.local_models(self.rank)

    @property
    def ranks(self) -> range:
        return self.placement.config.ranks(self.model)

    @property
    def stage(self) -> Stage:
        return self.placement.stage_of(self.rank, self.model.name)

    @property
    def has_loss(self) -> bool:
        """Whether this sub-model is the one that computes the loss."""
        return self.model is self.placement.config.last


#: Set once the flags are validated, if they include `--dist-train`.
config: Config | None = None
session: Session | None = None


def is_on() -> bool:
    return config is not None


def is_running() -> bool:
    return session is not None


def require_config() -> Config:
    if config is None:
        raise ConfigError("this needs --dist-train, or configure(dist_train=True, ...).")
    return config


def require_session() -> Session:
    if session is None:
        require_config()
        raise ConfigError("this needs initialize_model_parallel to have been called.")
    return session


def _rank() -> int:
    import torch.distributed as dist

    if session:
        return session.rank
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def get_dist_model_config(name: str | None = None, rank: int | None = None) -> SubModel:
    """The entry of the sub-model `name`, or of the owner of `rank`; by default, the one in use."""
    if name is not None:
        return require_config().named(name)
    if rank is None and session:
        return session.model
    return require_config().at(_rank() if rank is None else rank)


def get_local_names() -> list[str]:
    """The sub-models on this rank: those that share it, and last the one that owns it."""
    return [model.name for model in require_config().local_models(_rank())]


@contextmanager
def use(name: str) -> Iterator[None]:
    """Let Megatron's groups, arguments and random state be those of the local sub-model `name`."""
    running = require_session()
    before, model = running.model, running.placement.config.named(name)
    if model is before:
        yield
        return
    if running.rank not in running.placement.config.ranks(model):
        raise model.error(f"it does not run on rank {running.rank}")
    running.switch(before.name, name)
    running.model = model
    try:
        yield
    finally:
        running.switch(name, before.name)
        running.model = before


def is_in_subworld(name: str) -> bool:
    """Whether `name` is the sub-model in use on this rank."""
    return get_dist_model_config(name).name == get_dist_model_config().name


def is_forward_only_model() -> bool:
    return is_on() and get_dist_model_config().forward_only


def is_pipeline_first_stage(is_global: bool = False) -> bool:
    """Whether this is its sub-model's first stage; with `is_global`, also that nothing feeds it."""
    running = require_session()
    return running.stage.number == 0 and not (is_global and running.model.inputs)


def is_pipeline_last_stage(is_global: bool = False) -> bool:
    """Whether this is its sub-model's last stage; with `is_global`, also that it has the loss."""
    running = require_session()
    is_last = running.stage == running.placement.last_stage(running.model.name)
    return is_last and (running.has_loss or not is_global)


def get_micro_batch_size(size: int) -> int:
    """This sub-model's micro-batch size, when that of the `main_dp` one is `size`."""
    running = require_session()
    return Batches.of(running.placement, size, "micro-batch size").cuts[running.model.name].share


def get_num_microbatches(global_batch_size: int, size: int) -> int:
    """This sub-model's forward steps a replica, when the main micro-batch size is `size`."""
    running = require_session()
    batches = Batches.of(running.placement, size, "micro-batch size")
    count = batches.microbatches(global_batch_size, "the global batch size")
    return count // batches.cuts[running.model.name].span


def get_checkpoint_folder(folder: str | Path) -> Path:
    """The folder of the sub-model in use, given the one that `saving` or `loading` gave."""
    owner = Path(replacing.final_name(str(folder)))
    path = Path(replacing.redirect(owner.parents[1] / require_session().model.name / owner.name))
    path.mkdir(parents=True, exist_ok=True)
    return path


def get_inputs() -> dict[str, Any]:
    """In a forward step on a sub-model's first stage: each input's output for these samples."""
    return require_session().inputs


def get_subworld_group() -> Any:
    """The process group of all ranks of this sub-model."""
    return require_session().group


@contextmanager
def as_default_group() -> Iterator[None]:
    """Make this sub-model torch.distributed's whole world, with ranks from 0.

    For code that addresses the world and rank 0 without asking, as checkpointing does.
    No group may be created inside.
    """
    import torch.distributed as dist

    running, world = require_session(), dist.distributed_c10d._world
    default, ranks = world.default_pg, dict(world.pg_group_ranks)
    first = 0 if default is running.group else running.ranks.start
    for group, members in ranks.items():
        world.pg_group_ranks[group] = {rank - first: at for rank, at in members.items()}
    world.default_pg = running.group
    try:
        yield
    finally:
        world.default_pg = default
        world.pg_group_ranks.update(ranks)
