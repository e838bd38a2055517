"""Choose the checkpoint that a load reads."""

import dataclasses
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import sources, tracker
from mindspeed_ext.checkpoints.sources import Kind, Request, Source
from mindspeed_ext.dist_train import checkpoints as sub_models
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints.context import Load, policy
from mindspeed_ext.utils.collectives import failing_together
from mindspeed_ext.utils.flags import as_list, flag
from mindspeed_ext.utils.log import say_once

#: Flags that make no sense on random weights.
_NEED_A_CHECKPOINT = (
    *("finetune", "ckpt_step", "exit_on_missing_checkpoint", "ckpt_convert_format"),
    *("skip_train", "freeze_all_layers", "moe_use_upcycling"),
)
#: Gives a checkpoint flag by name, with `load_dir` for `--load`.
Option = Callable[[str], Any]


def own_name() -> str:
    """This sub-model's, or "" without sub-models."""
    return state.get_dist_model_config().name if state.is_on() else ""


def choose(flags: Namespace, option: Option) -> dict[str, Source]:
    """By sub-model, the checkpoint in `--load`, or else in `--pretrained-checkpoint`."""
    load, pretrained = option("load_dir"), option("pretrained_checkpoint")
    weights_only = bool(option("finetune") or getattr(flags, "freeze_all_layers", False))
    if any("://" in str(each) for each in (load, pretrained)) or (
        option("non_persistent_ckpt_type") == "local"
    ):
        return {own_name(): Source(Kind.EXTERNAL, weights_only=weights_only)}
    request = Request(Path(load or ""), option("ckpt_step"), weights_only, _own_paths(flags))
    found = _find(request) if load else {own_name(): sources.NOTHING}
    if option("non_persistent_ckpt_type") == "global" and request.step is None:
        found[""] = _newer(found[""], request, option("non_persistent_global_ckpt_dir"))
    if pretrained and not all(found.values()):
        initial = _find(dataclasses.replace(request, root=Path(pretrained), weights_only=True))
        if not any(initial.values()) and not any(found.values()):
            raise ConfigError(f"--pretrained-checkpoint {pretrained} holds no checkpoint")
        for name, source in initial.items():
            found[name] = found.get(name) or dataclasses.replace(source, pretrained=True)
    return found


def _find(request: Request) -> dict[str, Source]:
    """The arguments of a sub-model name its folder inside the job's."""
    if state.is_on() and request.root.name == own_name():
        whole = dataclasses.replace(request, root=request.root.parent)
        return sub_models.find(whole, state.require_config())
    return {own_name(): sources.find(request)}


def _newer(persistent: Source, request: Request, folder: str | None) -> Source:
    root = Path(folder or request.root / "non_persistent")
    iteration = tracker.read(root)
    if iteration is None or iteration < persistent.iteration:
        return persistent
    return Source(Kind.MEGATRON, root, iteration, weights_only=request.weights_only)


def _own_paths(flags: Namespace) -> tuple[str, ...]:
    """What the job reads or writes besides its checkpoints may lie beside them."""
    values = (value for name, value in vars(flags).items() if name not in ("load", "save"))
    words = [word for value in values for word in as_list(value)]
    if flags.non_persistent_ckpt_type and flags.load:
        words.append(os.path.join(flags.load, "non_persistent"))
    return tuple(os.path.abspath(word) for word in words if word and isinstance(word, str))


def foresee(flags: Namespace) -> Source:
    """What this rank will load, for a model that must be built to fit. It does not communicate."""
    try:
        return choose(flags, (vars(flags) | {"load_dir": vars(flags).get("load")}).get)[own_name()]
    except ConfigError:  # the load reports it, on all ranks
        return sources.NOTHING


def find_source(load: Load) -> None:
    """On every rank of the job. All must find the same, for every sub-model."""
    with failing_together():
        found = choose(load.flags, load.option)
    sources.require_agreement(found)
    load.source = found[own_name()]
    if not any(found.values()):
        _refuse_random_weights(load)
    elif state.is_on() and len(found) > 1:
        save = policy().save and not load.option("finetune") and Path(policy().save).parent
        with failing_together():
            sub_models.check(found, state.require_config(), save or None, load.is_strict)
        if not all(source and not source.weights_only for source in found.values()):
            say_once(*(_initial_weights(name, source) for name, source in found.items()))


def _initial_weights(name: str, source: Source) -> str:
    if not source:
        return f"'{name}' has no checkpoint, so its weights are random."
    return f"'{name}' starts at iteration 0, with the weights of {source.folder}."


def _refuse_random_weights(load: Load) -> None:
    for name in _NEED_A_CHECKPOINT:
        value = load.option(name) if hasattr(policy(), name) else getattr(load.flags, name, None)
        if value is not None and value is not False:
            raise ConfigError(
                f"{flag(name)} needs a checkpoint, and {load.option('load_dir')} holds none"
            )


def require_a_folder() -> None:
    """Without one, Megatron does not call `load_checkpoint`."""
    if not (policy().load or policy().pretrained_checkpoint):
        for name in ("finetune", "ckpt_step", "exit_on_missing_checkpoint"):
            if getattr(policy(), name):
                raise ConfigError(f"{flag(name)} needs --load")
