"""Give Megatron's initializer our rank lists, and free what it makes."""

import sys
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mindspeed_ext import device, settings
from mindspeed_ext.hccl import keys
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.patches import site
from mindspeed_ext.patches.hccl import options
from mindspeed_ext.patches.process_groups import extra, state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.process_groups import flags, summary
from mindspeed_ext.process_groups.layout import WORLD
from mindspeed_ext.rules import book
from mindspeed_ext.utils.attrs import holding
from mindspeed_ext.utils.log import say, say_once

PATCHES = PatchSet()

#: While Megatron makes its groups: the rank generators that have asked for ranks.
_generators: ContextVar[list[Any] | None] = ContextVar("generators", default=None)


@PATCHES.wrap(
    f"{state.MODULE}.initialize_model_parallel",
    reason="Checks the layout and the options before the first group is made, and logs them.",
)
def initialize(original: Call, *args: Any, **kwargs: Any) -> Any:
    if not dist.is_initialized():
        return original(*args, **kwargs)  # which says so
    call = bind(original, args, kwargs)
    world_size = call.arguments.get("local_world_size") or dist.get_world_size()
    previous, setup = state.current, _setup_for(call.arguments, world_size)
    for name in ("nccl_communicator_config_path", "high_priority_stream_groups"):
        if name in call.arguments:
            call.arguments[name] = None  # now part of the config
    state.current = setup
    try:
        with holding(_generators, []):
            setup.collection = original(*call.args, **call.kwargs)
        extra.create(setup)
    except BaseException:
        state.current = previous
        raise
    options.update_world(HcclConfig.from_args(settings.get()) if state.subworld else setup.config)
    report(setup)
    return setup.collection


def _setup_for(arguments: dict[str, Any], world_size: int) -> state.Setup:
    args = settings.get()
    names = (*state.LAYOUT_FLAGS, "cp_comm_type", "dist_train")
    ours = {name: getattr(args, name, None) for name in names}
    if state.subworld:
        ours["rank_offset"] = state.subworld.first_rank
    layout = state.layout_for(arguments | ours, world_size)
    site.check(vars(args) | arguments, layout, [book.LAYOUT])
    config = HcclConfig.from_args(args, arguments["nccl_communicator_config_path"])
    for name in arguments.get("high_priority_stream_groups") or ():
        config = config.with_options(name, {"is_high_priority_stream": True})
    for name, own in state.subworld.options.items() if state.subworld else ():
        config = config.with_options(name, own)
    if layout:
        flags.check_job(layout, args, own=not state.subworld)
        config = config.sized_for(layout)
    return state.Setup(layout, config, timedelta(minutes=arguments["distributed_timeout_minutes"]))


def report(setup: state.Setup) -> None:
    """One line for each kind of group that has more than one rank."""
    names = {WORLD, *setup.names}
    if layout := setup.layout:
        model = f"{state.subworld.name}: " if state.subworld else ""
        lines = [model + summary.headline(layout)]
        for name in filter(names.__contains__, layout.families):
            size = setup.config.hccl(name).get(keys.BUFFER)
            buffer = f", buffer {size} MB" if size else ""
            shown = (family for family in layout.families[name] if family.size > 1)
            lines += [f"  {name}: {summary.describe(family)}{buffer}" for family in shown]
        say("\n".join(lines))
        say_once(*(f"{model}{note}" for note in flags.notes(layout)))
    say_once(*setup.config.notes(names, device.current().name))


@PATCHES.wrap(
    f"{state.MODULE}.create_all_gather_groups",
    reason="The all-gather groups' rank generators assume the default order.",
    since="0.18",
)
def create_all_gather_groups(original: Call, *args: Any, **kwargs: Any) -> Any:
    with holding(_generators, _generators.get() or []):
        return original(*args, **kwargs)


@PATCHES.wrap(
    f"{state.MODULE}.RankGenerator.get_ranks",
    reason="Takes the rank lists from our layout, in which experts can have their own order.",
)
def get_ranks(original: Call, self: Any, token: str, *args: Any, **kwargs: Any) -> Any:
    layout, generators = state.layout(), _generators.get()
    if generators is None or layout is None or args or kwargs:
        return original(self, token, *args, **kwargs)
    generators.append(self)
    # With EP 1 the two generators can look alike, but the dense one always asks first.
    grid = layout.expert if self.ep > 1 or self is not generators[0] else layout.dense
    return list(grid.along(*token.split("-")))


@PATCHES.wrap(
    f"{state.MODULE}.create_group",
    reason="Megatron leaves the timeout off some groups, and before 0.21 frees few of them.",
)
def create_group(original: Call, ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
    # Not bind(): this runs once for every group of every rank.
    if state.current and not args and kwargs.get("timeout") is None:
        kwargs["timeout"] = state.current.timeout
    group = original(ranks, *args, **kwargs)
    if state.current and hasattr(group, "rank"):  # a rank outside the group gets a number
        state.created.append((kwargs.get("group_desc"), group))
    return group


@PATCHES.wrap(
    f"{state.MODULE}.destroy_model_parallel",
    reason="Clears our state, and frees the groups that Megatron only forgets.",
)
def destroy(original: Call, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    state.current = None
    # 0.12 keeps this, and then takes a later job's ranks for members of a group that they lack.
    vars(sys.modules[state.MODULE])["_POSITION_EMBEDDING_GLOBAL_RANKS"] = None
    retire({group: None for _, group in state.created})


def retire(successors: dict[Any, Any]) -> None:
    """Free groups, and put each one's successor, or None, wherever Megatron keeps it."""
    by_id = {id(old): new for old, new in successors.items()}
    holders = [sys.modules[state.MODULE], state.current and state.current.collection]
    for names in map(vars, filter(None, holders)):
        for name, value in names.items():
            names[name] = _replaced(value, by_id)
    state.created[:] = [entry for entry in state.created if entry[1] not in successors]
    for group in reversed(successors):
        if group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)


def _replaced(value: Any, by_id: dict[int, Any]) -> Any:
    """Containers only lose old groups: `create_group` has listed the new ones already."""
    if isinstance(value, list) and any(id(item) in by_id for item in value):
        return [item for item in value if id(item) not in by_id]
    if isinstance(value, dict) and any(id(item) in by_id for item in value.values()):
        return {key: item for key, item in value.items() if id(item) not in by_id}
    return by_id.get(id(value), value)
