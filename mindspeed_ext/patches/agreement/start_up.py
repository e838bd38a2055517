"""Gather what this rank was asked to do, and compare it with the others before groups are made."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mindspeed_ext import __version__, settings
from mindspeed_ext.agreement import rendezvous, values
from mindspeed_ext.dist_train import state as dist_train
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.patches import release
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.flags import flag
from mindspeed_ext.utils.spelling import nearest, normalize

PATCHES = PatchSet()

#: The names of the features' flags.
own_flags: list[str] = []
_parser = ArgumentParser("mindspeed_ext")
#: Megatron's arguments as they were parsed, and whether the ranks have compared them yet.
_command_line: dict[str, Any] = {}
_compared = False


@PATCHES.wrap(
    "megatron.training.arguments.add_megatron_arguments",
    reason="Errors name an argument by its flag.",
)
def keep_parser(original: Call, *args: Any, **kwargs: Any) -> Any:
    global _parser
    _parser = original(*args, **kwargs)
    return _parser


@PATCHES.wrap(
    "megatron.training.arguments.validate_args",
    reason="Ranks compare what they were given, not what is derived from it or from a sub-model.",
    order=2,
)
def keep_command_line(original: Call, *args: Any, **kwargs: Any) -> Any:
    global _command_line, _compared
    given = bind(original, args, kwargs).arguments["args"]
    flags = {a.dest: a.option_strings for a in reversed(_parser._actions) if a.option_strings}
    exempt = _exempt(given)
    for name in sorted(exempt - vars(given).keys()):
        hint = f"; did you mean {close}?" if (close := nearest(name, vars(given))) else ""
        raise ConfigError(f"--rank-specific-args: there is no argument {name}{hint}")
    parsed: dict[str, Any] = {}
    for name, value in vars(given).items():
        if name not in exempt:
            parsed |= values.shared(name, value, _label(name, flags.get(name)))
    result = original(*args, **kwargs)
    _command_line, _compared = parsed, False
    return result


def _label(name: str, flags: Any) -> str:
    if not flags:
        return name
    return flag(name) if flag(name) in flags else f"{name} ({flags[0]})"


def _exempt(args: Namespace) -> set[str]:
    return set(map(normalize, getattr(args, "rank_specific_args", None) or ()))


@PATCHES.wrap(
    f"{state.MODULE}.initialize_model_parallel",
    reason="Ranks with different flags or config files would drift apart or hang.",
    order=2,
)
def compare_first(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    if not given.get("local_world_size"):  # which splits the world into jobs of their own
        _compare(given, given["distributed_timeout_minutes"])
    return original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.training.initialize._initialize_distributed",
    reason="A script that makes its own groups needs the ranks' settings compared too.",
)
def compare_if_not_yet(original: Call, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not _compared:
        _compare({}, settings.get().distributed_timeout_minutes)
    return result


def _compare(arguments: dict[str, Any], minutes: float) -> None:
    """`arguments` are the initializer's."""
    global _compared
    if dist.is_initialized() and (store := _store_with_peers()):
        ours, _compared = _settings(arguments), True
        rank, size = dist.get_rank(), dist.get_world_size()
        rendezvous.compare(store, rank, size, ours, timedelta(minutes=minutes))


def _store_with_peers() -> Any:
    """None in a world of one, and in a dry run where one process poses as a rank of many."""
    store = base = dist.distributed_c10d._get_default_store()
    while isinstance(base, dist.PrefixStore):
        base = base.underlying_store
    poses = dist.get_backend() == "fake" or isinstance(base, dist.HashStore)
    return None if poses or dist.get_world_size() == 1 else store


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Causes come before their effects, because only the first difference is named."""
    args = settings.get()
    found = {"mindspeed_ext": __version__, "megatron-core": release.version(), **_command_line}
    files = HcclConfig.from_args(args, arguments.get("nccl_communicator_config_path")).files
    current = {name: getattr(args, name, None) for name in own_flags}
    if config := dist_train.config:
        names = [model.name for model in config.models]
        entries = {model.name: asdict(model) | {"source": None} for model in config.models}
        found["the --dist-train config"] = values.plain({"the list of names": names, **entries})
        # Most others are now those of this rank's sub-model.
        arguments = {"order": arguments.get("order")}
        current = {} if _command_line else current
    exempt = _exempt(args)
    if exempt.isdisjoint(("hccl_config", "nccl_communicator_config_path")):
        found["the file of group options"] = values.plain(files)
    for owner, named in (("", current), ("initialize_model_parallel's ", arguments)):
        for name, value in named.items():
            if name not in exempt and not callable(value):
                found |= values.shared(name, value, owner + name)
    return found
