"""Give each rank its sub-model's arguments, before Megatron derives anything from them."""

import copy
import io
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from mindspeed_ext.dist_train import checkpoints, flags
from mindspeed_ext.dist_train.config import DEGREES, Config, SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl.job import flag
from mindspeed_ext.patches.dist_train.optimizer import OVERLAPS
from mindspeed_ext.patches.groups import state as groups
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_UNSUPPORTED = (
    # Other schedules
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "pipeline_model_parallel_layout",
    "defer_embedding_wgrad_compute",
    "overlap_moe_expert_parallel_comm",
    # Other batches
    "hybrid_context_parallel",
    "dynamic_context_parallel",
    "sequence_packing_scheduler",
    "full_validation",
    "perform_rl_step",
    # Other optimizers
    "use_torch_fsdp2",
    "use_custom_fsdp",
    "use_megatron_fsdp",
    "dsa_indexer_clip_grad",
    "freeze_all_layers",
    # Checkpoints that one sub-model would finish, delete or read on its own
    "async_save",
    "non_persistent_ckpt_type",
    "save_retain_interval",
    "use_checkpoint_args",
    "ckpt_convert_format",
    "moe_use_upcycling",
    "log_progress",
)
_FOLDERS = ("save", "load", "pretrained_checkpoint", "dataloader_save")
#: How Megatron's checks fail.
_REFUSALS = (AssertionError, ValueError, RuntimeError, ZeroDivisionError)
_CHOICES = {"optimizer": ("adam", "sgd"), "ckpt_format": ("torch", "torch_dist")}


@PATCHES.wrap(
    "megatron.training.arguments.parse_args",
    reason="Adds `--mm-model`, unless the script does.",
)
def parse_args(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
def validate(original: Callable[..., Any], *positional: Any, **keywords: Any) -> Any:
    from megatron.training.arguments import core_transformer_config_from_args

    given = bind(original, positional, keywords).arguments
    args, defaults = given["args"], given["defaults"]
    config = flags.read(args)
    if config is None:
        return original(args, defaults)
    vars(args).update({k: v for k, v in defaults.items() if getattr(args, k, None) is None})
    _refuse_unsupported(args)
    world_size = args.world_size
    placement = Placement.of(config, world_size, vars(args), groups.layout_for)
    changes = {model.name: _changes(placement, model, args) for model in config.models}
    for model in config.models:
        trial = copy.deepcopy(args)
        vars(trial).update(changes[model.name])
        with model.blamed(*_REFUSALS), redirect_stdout(io.StringIO()):
            original(trial, defaults)
            core_transformer_config_from_args(trial)  # which has checks of its own
    if args.rank == 0:
        groups.say(_notes(config, args))
    vars(args).update(changes[config.at(args.rank).name])
    result = original(args, defaults)
    args.world_size = world_size  # for the rendezvous, and to tell which rank logs
    return result


def _refuse_unsupported(args: Namespace) -> None:
    value = vars(args).get
    refused = [flag(name) for name in _UNSUPPORTED if value(name)]
    refused += [f"{flag(n)} {value(n)}" for n, known in _CHOICES.items() if value(n) not in known]
    if refused:
        raise ConfigError(f"--dist-train does not support {', '.join(refused)}.")


def _changes(placement: Placement, model: SubModel, args: Namespace) -> dict[str, Any]:
    changes = {"world_size": model.world_size, **model.degrees, **model.args}
    if "num_query_groups" in model.args:  # Megatron reads it only under this flag
        changes["group_query_attention"] = model.args["num_query_groups"] is not None
    if not changes.get("num_experts", args.num_experts):
        changes["moe_ffn_hidden_size"] = None
    for name in ("micro_batch_size", "eval_micro_batch_size"):
        if size := getattr(args, name, None):
            changes[name] = placement.micro_batch_size(model, size, flag(name))
    resized = getattr(args, "decrease_batch_size_if_needed", False)
    if args.global_batch_size and args.micro_batch_size and not resized:
        placement.check_global_batch(args.global_batch_size, args.micro_batch_size)
    if model is not placement.config.last:
        changes |= dict.fromkeys(OVERLAPS, False)
    return changes | _folders(placement.config, model, args)


def _folders(config: Config, model: SubModel, args: Namespace) -> dict[str, Any]:
    names = (name for name in _FOLDERS if getattr(args, name, None))
    changes: dict[str, Any] = {n: os.path.join(getattr(args, n), model.name) for n in names}
    if not args.load:
        return changes
    own = checkpoints.own_records(args.load, config)
    if not args.finetune:
        changes["ckpt_step"] = checkpoints.finished(args.load, config, args.ckpt_step)
        if changes["ckpt_step"] is not None:
            return changes
        if "release" not in own.values():
            return changes | {"load": args.load}  # where Megatron finds nothing: a first run
    if own and model.name not in own and model.forward_only:
        raise model.error(f"it is frozen, and {changes['load']} holds no checkpoint")
    return changes


def _notes(config: Config, args: Namespace) -> list[str]:
    notes = []
    if replaced := [flag(name) for name in DEGREES if getattr(args, name) not in (None, 1)]:
        notes.append(f"{config.path} takes the place of {', '.join(replaced)}.")
    if args.load and (own := checkpoints.own_records(args.load, config)):
        absent = [model.name for model in config.models if model.name not in own]
        notes += [f"{args.load} holds no checkpoint of '{name}'." for name in absent]
    if overlaps := [flag(name) for name in OVERLAPS[:2] if getattr(args, name)]:
        notes.append(f"Only the sub-model '{config.last.name}' uses {' and '.join(overlaps)}.")
    return notes
