"""The groups that Megatron lacks: made after its own, from the same layout."""

import importlib
from typing import Any

import torch.distributed as dist

from mindspeed_ext.context_parallel.flags import HYBRID, RING, ULYSSES, resolve_kind
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.process_groups.groups import ContextGroups, GroupInfo


def create(setup: state.Setup) -> None:
    """Through Megatron's `create_group`, so that they get its timeout and are freed with it."""
    megatron, rank = importlib.import_module(state.MODULE), dist.get_rank()
    for name, family in setup.layout.extra_families.items() if setup.layout else ():
        for ranks in family:
            options = megatron.get_nccl_options(name, {})
            group = megatron.create_group(ranks, pg_options=options, group_desc=name.upper())
            if rank in ranks:
                setup.extra[name] = GroupInfo(tuple(ranks), ranks.index(rank), group)


def group(name: str) -> Any:
    """This rank's group called `name`, or None if the job has none."""
    found = state.current and state.current.extra.get(name)
    return found.group if found else None


def comm(name: str, needs: str, overlap_group: str = "") -> GroupInfo:
    """This rank's group called `name`, which the flags in `needs` turn on."""
    setup, _ = state.require_layout(f"the group {name}")
    if name not in setup.extra:
        raise ConfigError(
            f"there is no group {name}: it needs {needs}, set before initialize_model_parallel."
        )
    found = setup.extra[name]
    return GroupInfo(found.ranks, found.index, found.group, group(overlap_group))


def info_of(process_group: Any, overlap_group: Any = None) -> GroupInfo:
    """One of Megatron's groups."""
    ranks = tuple(dist.get_process_group_ranks(process_group))
    return GroupInfo(ranks, dist.get_rank(process_group), process_group, overlap_group)


def context_groups(cp_comm_type: str | None = None) -> ContextGroups:
    """The groups of an attention layer whose config has `cp_comm_type`."""
    megatron = importlib.import_module(state.MODULE)
    _, layout = state.require_layout("context-parallel attention")
    scheme = layout.context
    kind = resolve_kind(scheme.algorithm, cp_comm_type)
    if cp_comm_type is None and len(scheme.kinds) == 1:
        (kind,) = scheme.kinds
    layout.check_kind(kind)
    if layout.tensor.xy:
        whole = comm("tp_y_cp", "--tp-2d", overlap_group="tp_y_cp_overlap")
    else:
        whole = info_of(megatron.get_context_parallel_group(), group("cp2"))
    degree = scheme.degree(kind, whole.size, layout.cp_levels)
    heads, blocks = (whole.group, None) if kind == ULYSSES else (None, whole.group)
    if kind == HYBRID and layout.cp_levels:
        heads, blocks = megatron.get_hierarchical_context_parallel_groups()
    elif kind == HYBRID and whole.size > 1:
        needs = "--context-parallel-algo hybrid_cp_algo"
        heads, blocks = comm("cp_ulysses", needs).group, comm("cp_ring", needs).group
    ring = whole.part(whole.size // degree, degree, blocks, whole.overlap_group)
    window = ring.part(1)
    if kind in (RING, HYBRID) and group("cp_ring_intra"):
        window = comm("cp_ring_intra", "--cp-window-size", overlap_group="cp_ring_intra_overlap")
    return ContextGroups(kind, whole, whole.part(degree, group=heads), ring, window)
