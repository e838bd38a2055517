"""Run Megatron's initializer once for each sub-model, and keep the state of this rank's."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.dist_train import state
from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.patches import site
from mindspeed_ext.patches.dist_train import switching
from mindspeed_ext.patches.process_groups import state as groups
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.rules import book
from mindspeed_ext.utils.attrs import swapped

PATCHES = PatchSet()
#: Settings that describe this rank's model, and so say nothing of another's groups.
_NOT_THEIRS = dict.fromkeys(("num_attention_heads", "num_experts", "hccl_group_buffer_adaptive"))


@PATCHES.wrap(
    f"{groups.MODULE}.initialize_model_parallel",
    reason="Makes every sub-model's groups, and leaves the getters answering for this rank's.",
    when=state.is_on,
    order=1,
)
def initialize(original: Call, *args: Any, **kwargs: Any) -> Any:
    if not dist.is_initialized() or state.is_running():
        return original(*args, **kwargs)  # which says so
    arguments, rank = bind(original, args, kwargs).arguments, dist.get_rank()
    placement = _placement(arguments, dist.get_world_size(), rank)
    megatron = vars(sys.modules[groups.MODULE])
    blank, kept, returned = dict(megatron), {}, {}
    for model in placement.config.models:
        with _as_world(model, placement.config.ranks(model), rank):
            result = original(**arguments | model.degrees)
        kept[model.name] = dict(megatron), groups.current
        returned[model.name] = result
        megatron.update(blank)
    *others, owner = (model.name for model in placement.config.local_models(rank))
    own, groups.current = kept[owner]
    megatron.update(own)
    _begin(placement, rank, switching.GlobalsSwapper({name: kept[name] for name in others}))
    return returned[owner]


def _placement(arguments: dict[str, Any], world_size: int, rank: int) -> Placement:
    site.check(arguments | {"dist_train": True}, topics=[book.DIST_TRAIN, book.LAYOUT])
    order = {"expert_parallel_order": getattr(settings.get(), "expert_parallel_order", None)}
    config = state.require_config()
    placement = Placement.of(config, world_size, arguments | order, groups.layout_for)
    model = config.at(rank)
    layout = placement.layouts[model.name]
    for name, size in (model.degrees | {"expert_tensor_parallel_size": layout.etp}).items():
        if arguments[name] not in (None, 1, size):
            raise model.error(
                f"{name} is {size}, but initialize_model_parallel was given {arguments[name]}"
            )
    return placement


@contextmanager
def _as_world(model: SubModel, ranks: range, rank: int) -> Iterator[None]:
    """torch needs every rank to create every group, so outsiders pose as the first member."""

    def posing(ask: Callable[..., int], answer: int) -> Callable[..., int]:
        return lambda group=None: answer if group is None else ask(group)

    get_rank = posing(dist.get_rank, rank if rank in ranks else ranks.start)
    own = rank in ranks and (not model.shares or model.name in switching.arguments)
    with (
        swapped(dist, get_rank=get_rank, get_world_size=posing(dist.get_world_size, len(ranks))),
        swapped(groups, subworld=groups.Subworld(model.name, ranks.start, model.hccl)),
        settings.override(**(switching.arguments.get(model.name, {}) if own else _NOT_THEIRS)),
    ):
        yield


def _begin(placement: Placement, rank: int, switch: switching.GlobalsSwapper) -> None:
    from megatron.core import parallel_state

    from mindspeed_ext.dist_train.pipeline import Pipeline

    config = placement.config

    def create(ranks: Any, name: str) -> Any:
        return parallel_state.create_group(list(ranks), group_desc=f"DIST_TRAIN_{name}")

    worlds = {model.name: create(config.ranks(model), "SUBWORLD") for model in config.owners}
    trained = sorted({r for m in config.models if not m.forward_only for r in config.ranks(m)})
    everyone_trains = len(trained) == dist.get_world_size()
    joined = dist.group.WORLD if everyone_trains or not trained else create(trained, "TRAINED")
    owner, stage_groups = config.at(rank), {}
    state.session = state.Session(placement, rank, worlds[owner.name], joined, owner, switch)
    for name in state.get_local_names():
        with state.use(name):
            stage_groups[name] = parallel_state.get_pipeline_model_parallel_group()
    state.session.pipeline = Pipeline(placement, rank, stage_groups)


@PATCHES.wrap(
    f"{groups.MODULE}.destroy_model_parallel",
    reason="Forgets the sub-models' groups with Megatron's.",
    when=state.is_running,
)
def destroy(original: Call, *args: Any, **kwargs: Any) -> None:
    state.session = None
    original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.core.timers.Timer.start",
    "megatron.core.timers.Timer.stop",
    reason="Sub-models time different things, so a timer's barrier must not span them.",
    when=state.is_running,
)
def own_barrier(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self._barrier_group is not None:
        return original(self, *args, **kwargs)
    with swapped(self, _barrier_group=state.get_subworld_group()):
        return original(self, *args, **kwargs)
