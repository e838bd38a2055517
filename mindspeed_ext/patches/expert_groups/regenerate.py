"""Rebuild the expert groups for new sizes, and leave the others alone."""

import gc
import importlib
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release, site
from mindspeed_ext.patches.process_groups import lifetime, state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.process_groups import flags
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.rules import book

PATCHES = PatchSet()

#: By Megatron's `group_desc`, less any `_GLOO`: the group's name, and whose ranks it has.
_EXPERT_GROUPS = {
    "EXPERT_MODEL_PARALLEL_GROUP": ("ep", "ep"),
    "EXPERT_TENSOR_PARALLEL_GROUP": ("ep_tp", "ep_tp"),
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": ("tp_ep_mp", "tp_ep_mp"),
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": ("tp_ep_pp", "tp_ep_pp"),
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP": ("tp_ep_gtp_remat_pp", "tp_ep_pp"),
    "EXPERT_DATA_PARALLEL_GROUP": ("ep_dp", "ep_dp"),
    "EXPERT_DATA_PARALLEL_GROUP_AG": ("ep_dp", "intra_ep_dp"),
    "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L0": ("intra_ep_dp", "intra_ep_dp"),
    "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L1": ("inter_ep_dp", "inter_ep_dp"),
}
_WISHES = 4  # how many numbers ranks compare: two sizes and two strides
#: Each live MoE layer, and the groups that it was built on.
_layers: "weakref.WeakKeyDictionary[Any, state.Setup | None]" = weakref.WeakKeyDictionary()


@PATCHES.wrap(
    "megatron.core.transformer.moe.moe_layer.BaseMoELayer.__init__",
    reason="Expert groups cannot be rebuilt under a layer that uses them.",
)
def note_layer(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _layers[self] = state.current


@PATCHES.wrap(
    "megatron.core.tensor_parallel.random.model_parallel_cuda_manual_seed",
    reason="Expert weights are drawn from a seed that depends on the expert ranks.",
)
def note_seed(original: Call, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if state.current:
        given = bind(original, args, kwargs).arguments
        kept = {name: given[name] for name in given.keys() - {"ep_rank", "etp_rank"}}
        state.current.seed_again = partial(original, **kept)


def regenerate(ep: int, expert_tp: int | None, order: str | None) -> None:
    """See `mindspeed_ext.parallel_state.regenerate_expert_groups`."""
    setup, old = state.require_layout("regenerate_expert_groups")
    if getattr(settings.get(), "dist_train", False):
        raise ConfigError("regenerate_expert_groups does not support --dist-train.")
    try:
        new = _resized(old, ep, expert_tp, order)
        config = setup.config.sized_for(new)
    except ConfigError:
        _vote(setup, [0] * _WISHES)  # or ranks that asked for something else would wait
        raise
    wanted = [new.ep, new.etp, new.expert.stride("ep"), new.expert.stride("tp")]
    built, unanimous = _vote(setup, wanted)
    if built:
        raise ConfigError(
            "regenerate_expert_groups must run before a model is built on the expert groups, "
            "and a MoE layer is alive on at least one rank."
        )
    if not unanimous:
        raise ConfigError("regenerate_expert_groups needs the same sizes and order on every rank.")
    setup.layout, setup.config = new, config
    setup.options.clear()
    _rebuild(new)
    if setup.seed_again:
        setup.seed_again()
    args = settings.get()
    sizes = {"expert_model_parallel_size": new.ep, "expert_tensor_parallel_size": new.etp}
    vars(args).update({name: size for name, size in sizes.items() if name in args})
    if order:
        args.expert_parallel_order = order
    lifetime.report(setup)


def _resized(old: Layout, ep: int, expert_tp: int | None, order: str | None) -> Layout:
    expert_tp = old.etp if expert_tp is None else expert_tp
    new = replace(old, ep=ep, expert_tp=expert_tp, expert_order=order or old.expert_order)
    values = vars(settings.get()) | {"expert_parallel_order": new.expert_order}
    site.check(values, new, [book.LAYOUT])
    flags.check_job(new, settings.get())
    if new.groups("intra_dist_opt_instance") != old.groups("intra_dist_opt_instance"):
        raise ConfigError("these expert sizes would move ranks between optimizer instances.")
    return new


def _vote(setup: state.Setup, wanted: list[int]) -> tuple[bool, bool]:
    """Whether any rank has a model on the expert groups, and whether all want the same."""
    if _layers:
        gc.collect()  # a model that was dropped may still be in a reference cycle
    built = any(built_on is setup for built_on in _layers.values())
    votes = torch.tensor([built, *wanted, *(-n for n in wanted)], device="cuda")
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX)
    anywhere, *extremes = votes.tolist()
    return bool(anywhere), list(map(abs, extremes)) == wanted * 2


def _rebuild(layout: Layout) -> None:
    megatron = importlib.import_module(state.MODULE)
    rank, successors = dist.get_rank(), {}
    for desc, old in list(state.created):
        if desc is None or desc.replace("_GLOO", "") not in _EXPERT_GROUPS:
            continue
        name, family = _EXPERT_GROUPS[desc.replace("_GLOO", "")]
        how: dict[str, Any] = {"backend": "gloo"}
        if "_GLOO" not in desc:
            how = {"pg_options": megatron.get_nccl_options(name, {})}
        for ranks in layout.groups(family if family in layout.families else "ep_dp"):
            group = megatron.create_group(ranks, group_desc=desc, **how)
            if rank in ranks:
                successors[old] = group
    lifetime.retire(successors)
    if release.has(changes.EXPERT_RANKS):
        ranks = dist.get_process_group_ranks(megatron.get_expert_model_parallel_group())
        vars(megatron)["_EXPERT_MODEL_PARALLEL_RANKS"] = ranks
    for axis in ("model", "tensor"):
        getattr(megatron, f"set_expert_{axis}_parallel_world_size")(None)
        getattr(megatron, f"set_expert_{axis}_parallel_rank")(None)
