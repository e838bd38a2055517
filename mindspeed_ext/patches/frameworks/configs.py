"""Configs that a program builds by itself get the treatment that Megatron's arguments get."""

import dataclasses
import functools
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.compatibility import nvidia_flags
from mindspeed_ext.patching import PatchSet, bind

_BASE = "megatron.core.model_parallel_config.ModelParallelConfig"


class _Arguments(Namespace):
    """A config's fields as Megatron's arguments. Those that it lacks are not set."""

    transformer_impl = "local"

    def __getattr__(self, name: str) -> None:
        return None


class Flags(Protocol):
    def is_flag(self, name: str) -> bool: ...
    def given(self, mapping: Mapping[str, Any]) -> dict[str, Any]: ...


def without_fields(names: Iterable[str]) -> list[str]:
    """Those of `names` that this release's `TransformerConfig` does not have."""
    if not (names := list(names)):
        return []
    from megatron.core.transformer import TransformerConfig

    return [name for name in names if name not in TransformerConfig.__dataclass_fields__]


def as_arguments(values: dict[str, Any]) -> dict[str, Any]:
    """`values` as Megatron's parser would hold them."""
    values = dict(values)
    if "num_moe_experts" in values:
        values.setdefault("num_experts", values["num_moe_experts"])
    if isinstance(backend := values.get("attention_backend"), str):
        from megatron.core.transformer.enums import AttnBackend

        # Another name is a framework's own, which it translates before it builds a config.
        values["attention_backend"] = AttnBackend.__members__.get(backend, backend)
    return values


def _as_args(config: Any) -> Namespace:
    """Refuse what cannot run here, and return the rest under its arguments' names."""
    args = _Arguments(**vars(config))
    args.no_persist_layer_norm = not getattr(config, "persist_layer_norm", False)
    args.te_rng_tracker = getattr(config, "use_te_rng_tracker", False)
    try:
        nvidia_flags.refuse_unavailable(args)
    except ConfigError as error:
        raise ConfigError(f"this {type(config).__name__} {error}") from None
    return args


def adapt(config: Any) -> None:
    changes = nvidia_flags.choose_kernels(_as_args(config))
    changes.pop("moe_grouped_gemm", None)  # it also decides what the experts' weights are called
    if changes.pop("no_persist_layer_norm", False):
        changes["persist_layer_norm"] = False
    if "te_rng_tracker" in changes:
        changes["use_te_rng_tracker"] = changes.pop("te_rng_tracker")
    vars(config).update({name: value for name, value in changes.items() if name in vars(config)})


def _taking_flags(init: Callable[..., None], flags: Flags) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        extra = {name: kwargs.pop(name) for name in _flags_among(type(self), kwargs, flags)}
        for name, value in flags.given(extra).items():
            if value != (current := getattr(settings.get(), name)):
                raise ConfigError(
                    f"this {type(self).__name__} has {name}={value!r}, but the setting is "
                    f"{current!r}. Flags hold for the whole process: give it to repatch first."
                )
        vars(self).update(extra)
        init(self, *args, **kwargs)

    vars(__init__)["takes_flags"] = True
    return __init__


def _flags_among(cls: Any, names: Iterable[str], flags: Flags) -> list[str]:
    return [name for name in names if name not in cls.__dataclass_fields__ and flags.is_flag(name)]


def patches(flags: Flags) -> PatchSet:
    patch_set = PatchSet()

    # Not `__init__`: each dataclass below this one has its own, which calls no other.
    @patch_set.replace(
        f"{_BASE}.__new__",
        reason="verl gives the config the mapping that it gave `repatch`, flags included.",
        aliases=False,
    )
    def take_flags(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if _flags_among(cls, kwargs, flags) and not hasattr(cls.__init__, "takes_flags"):
            cls.__init__ = _taking_flags(cls.__init__, flags)
        return object.__new__(cls)

    @patch_set.wrap(
        "megatron.core.transformer.transformer_config.TransformerConfig.__post_init__",
        reason="Turns away from NVIDIA's kernels, and refuses what only they can do.",
    )
    def adapt_new(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        adapt(self)
        original(self, *args, **kwargs)

    @patch_set.wrap(
        "megatron.core.transformer.transformer_block.TransformerBlock.__init__",
        reason="Frameworks change a config after it is built.",
    )
    def adapt_changed(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        adapt(bind(original, args, kwargs).arguments["config"])
        original(*args, **kwargs)

    @patch_set.wrap(
        "megatron.core.optimizer.get_megatron_optimizer",
        "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel.__init__",
        reason="Refuses the options that need NVIDIA's hardware or libraries.",
    )
    def refuse_unavailable(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if dataclasses.is_dataclass(value) and not hasattr(value, "num_layers"):
                _as_args(value)
        return original(*args, **kwargs)

    return patch_set
