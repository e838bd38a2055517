"""Give each rank its sub-model's arguments, before Megatron derives anything from them."""

import copy
import io
import os
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from mindspeed_ext.dist_train import flags
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import DEGREES, Config, SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import site
from mindspeed_ext.patches.dist_train import samplers, switching
from mindspeed_ext.patches.dist_train.optimizer import OVERLAPS
from mindspeed_ext.patches.process_groups import state as groups
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.flags import flag
from mindspeed_ext.utils.log import say

PATCHES = PatchSet()
_FOLDERS = ("save", "load", "pretrained_checkpoint", "dataloader_save")
#: How Megatron's checks fail.
_REFUSALS = (AssertionError, ValueError, RuntimeError, ZeroDivisionError)


@PATCHES.wrap(
    "megatron.training.arguments.parse_args",
    reason="Adds `--mm-model`, unless the script does.",
)
def parse_args(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    provider, ours = call.arguments["extra_args_provider"], False

    def extended(parser: ArgumentParser) -> ArgumentParser:
        nonlocal ours
        parser = provider(parser) if provider else parser
        ours = flags.add_mm_model(parser)
        return parser

    call.arguments["extra_args_provider"] = extended
    parsed = original(*call.args, **call.kwargs)
    if ours and parsed.mm_model is not None and not parsed.dist_train:
        raise ConfigError("--mm-model needs --dist-train.")
    return parsed


@PATCHES.wrap(
    "megatron.training.arguments.validate_args",
    reason="Validates every sub-model's arguments on every rank, and keeps this rank's.",
    order=1,
)
def validate(original: Call, *positional: Any, **keywords: Any) -> Any:
    from megatron.training.arguments import core_transformer_config_from_args

    call = bind(original, positional, keywords)
    args, defaults = call.arguments["args"], call.arguments["defaults"]
    config = flags.read(args)
    if config is None:
        return original(*positional, **keywords)
    vars(args).update({k: v for k, v in defaults.items() if getattr(args, k, None) is None})
    site.check(config.job_wide(vars(args)))
    world_size = args.world_size
    placement = Placement.of(config, world_size, vars(args), groups.layout_for)
    changes, validated = _changes(placement, args), {}
    for model in config.models:
        trial = validated[model.name] = copy.deepcopy(args)
        vars(trial).update(changes[model.name])
        with model.blamed(*_REFUSALS), redirect_stdout(io.StringIO()):
            original(trial, *call.args[1:], **call.kwargs)
            core_transformer_config_from_args(trial)  # which has checks of its own
    if args.rank == 0:
        say(*_notes(config, args))
    _keep(config, args.rank, validated)
    vars(args).update(changes[config.at(args.rank).name])
    result = original(*positional, **keywords)
    args.world_size = world_size  # for the rendezvous, and to tell which rank logs
    return result


def _keep(config: Config, rank: int, validated: dict[str, Namespace]) -> None:
    *others, owner = (vars(validated[model.name]) for model in config.local_models(rank))
    differing = {key for own in others for key, value in own.items() if value != owner.get(key)}
    switching.arguments = {
        model.name: {key: own.get(key) for key in sorted(differing)}
        for model, own in zip(config.local_models(rank), others, strict=False)
    }
    samplers.arguments = validated


def _changes(placement: Placement, args: Namespace) -> dict[str, dict[str, Any]]:
    """By sub-model, the arguments that differ from the command line's."""
    config, sizes = placement.config, _sizes(placement, args)
    return {
        model.name: _shape(model, args)
        | {name: batches.cuts[model.name].share for name, batches in sizes.items()}
        | dict.fromkeys(() if model is config.last else OVERLAPS, False)
        | _folders(model, args)
        for model in config.models
    }


def _sizes(placement: Placement, args: Namespace) -> dict[str, Batches]:
    names = (name for name in ("micro_batch_size", "eval_micro_batch_size") if vars(args).get(name))
    sizes = {name: Batches.of(placement, getattr(args, name), flag(name)) for name in names}
    if batches := sizes.get("micro_batch_size"):
        if not any(vars(args).get(name) for name in ("global_batch_size", *samplers.RESIZING)):
            args.global_batch_size = batches.multiple
        resized = vars(args).get("decrease_batch_size_if_needed") and batches.is_even
        if args.global_batch_size and not resized:
            batches.microbatches(args.global_batch_size)
    return sizes


def _shape(model: SubModel, args: Namespace) -> dict[str, Any]:
    changes = model.arguments
    if not changes.get("num_experts", args.num_experts):
        changes["moe_ffn_hidden_size"] = None
    return changes


def _folders(model: SubModel, args: Namespace) -> dict[str, Any]:
    names = (name for name in _FOLDERS if getattr(args, name, None))
    return {name: os.path.join(getattr(args, name), model.name) for name in names}


def _notes(config: Config, args: Namespace) -> list[str]:
    notes = []
    if replaced := [flag(name) for name in DEGREES if getattr(args, name) not in (None, 1)]:
        notes.append(f"{config.path} takes the place of {', '.join(replaced)}.")
    if overlaps := [flag(name) for name in OVERLAPS[:2] if getattr(args, name)]:
        notes.append(f"Only the sub-model '{config.last.name}' uses {' and '.join(overlaps)}.")
    return notes
