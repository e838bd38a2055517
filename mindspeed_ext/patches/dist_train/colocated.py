"""`pretrain` knows one model a rank. Build those that share the rank, and take them along."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_TRAINING = "megatron.training.training"
#: The parts of 0.21's run config that hold arguments which differ by sub-model.
_SECTIONS = ("train", "validation", "optimizer", "ddp", "checkpoint", "dist")


@dataclasses.dataclass
class ColocatedModel:
    model: list[Any]
    optimizer: Any
    scheduler: Any
    checkpointing_context: dict[str, Any]

    def follow(self, owner: Any, config: Any) -> Any:
        """Its model, having had what the loop does to the owner's before a step."""
        from megatron.core.utils import get_model_config

        (model,) = self.model
        if model.training != owner.training:
            model.train(owner.training)
        own = get_model_config(model)
        for name in ("timers", "finalize_model_grads_func"):
            setattr(own, name, getattr(config, name))
        if owner.training and self.optimizer is not None:
            own.grad_scale_func = self.optimizer.scale_loss  # a frozen owner has no loss scale
            model.zero_grad_buffer()
        return model


def _names() -> list[str]:
    return state.get_local_names()[:-1]


def has_colocated() -> bool:
    return state.is_running() and bool(_names())


def without_groups(arguments: dict[str, Any]) -> dict[str, Any]:
    """Given none, Megatron takes the groups of the sub-model in use."""
    return {n: v for n, v in arguments.items() if not n.endswith(("_group", "pg_collection"))}


@PATCHES.wrap(
    f"{_TRAINING}.setup_model_and_optimizer",
    reason="Builds and loads each sub-model that shares this rank, before the one that owns it.",
)
def set_up(original: Call, *args: Any, **kwargs: Any) -> Any:
    session, given = state.require_session(), bind(original, args, kwargs).arguments
    if given["model_provider_func"] is None:
        raise ConfigError("sub-models that share ranks need a model_provider function.")
    flags, owner_config = vars(settings.get()), _run_config()
    for name in _names():
        before = dict(flags)
        with state.use(name), state.as_default_group():
            context: dict[str, Any] = {}
            own = given | {"checkpointing_context": context} | _own_setup(given, owner_config)
            model, optimizer, scheduler = original(**own)
        session.colocated_models[name] = ColocatedModel(model, optimizer, scheduler, context)
        flags.update(before)  # loading expects to find no progress
    model, optimizer, scheduler = original(*args, **kwargs)
    if scheduler is not None:
        _drive(scheduler, [each.scheduler for each in session.colocated_models.values()])
    return model, optimizer, scheduler


def _run_config() -> tuple[Any, Any] | None:
    """From 0.21: the config in use, and the one that the arguments alone would give."""
    if not release.has(changes.RUN_CONFIG):
        return None
    from megatron.training import argument_utils, global_vars

    plain = argument_utils.pretrain_cfg_container_from_args(copy.copy(settings.get()))
    plain.finalize()
    return global_vars.get_run_config(), plain


def _own_setup(given: dict[str, Any], owner: tuple[Any, Any] | None) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if given.get("pg_collection") is not None:
        from megatron.core.process_groups_config import ProcessGroupCollection

        own["pg_collection"] = ProcessGroupCollection.use_mpu_process_groups()
    if owner and (ours := _run_config()):
        from megatron.training import argument_utils, global_vars

        own["cfg_container"] = config = _changed(*owner, ours[1])
        argument_utils.resolve_tokenizer_vocab_size(config)
        global_vars._GLOBAL_RUN_CONFIG = config
    return own


def _changed(edited: Any, before: Any, after: Any) -> Any:
    """The script's config, with the model of `after` and all else in which that differs."""
    config = copy.copy(edited)
    config.model = after.model
    for name in _SECTIONS:
        old, new = (vars(getattr(plain, name)) for plain in (before, after))
        setattr(config, name, section := copy.copy(getattr(edited, name)))
        vars(section).update({key: value for key, value in new.items() if value != old.get(key)})
    return config


def _drive(scheduler: Any, others: list[Any]) -> None:
    steps = [each.step for each in (*others, scheduler)]

    def step(*args: Any, **kwargs: Any) -> None:
        for own in steps:
            own(*args, **kwargs)

    scheduler.step = step


@PATCHES.wrap(
    f"{_TRAINING}.build_train_valid_test_data_iterators",
    reason="Each sub-model on this rank reads its own share of the samples.",
)
def data_iterators(original: Call, *args: Any, **kwargs: Any) -> Any:
    owner, made = original(*args, **kwargs), []  # first: with all ranks, it builds the caches
    for name in _names():
        with state.use(name), state.as_default_group():
            made.append(original(*args, **kwargs))
    return tuple(map(list, zip(*made, owner, strict=True)))


def saves(given: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each sub-model on this rank, the arguments of `save_checkpoint`, given the owner's."""
    session, iterators = state.require_session(), given["train_data_iterator"]
    for at, name in enumerate(state.get_local_names()):
        own = dict(given)
        if session.colocated_models and isinstance(iterators, list):
            own["train_data_iterator"] = iterators[at]
        if colocated_model := session.colocated_models.get(name):
            own = without_groups(own) | {
                "model": colocated_model.model,
                "optimizer": given["optimizer"] and colocated_model.optimizer,
                "opt_param_scheduler": given["opt_param_scheduler"] and colocated_model.scheduler,
                "checkpointing_context": colocated_model.checkpointing_context,
            }
            own.pop("on_saved", None)
        yield name, own
