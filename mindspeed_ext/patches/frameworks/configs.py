"""Configs that a program builds by itself get the treatment that Megatron's arguments get."""

import dataclasses
import functools
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import site
from mindspeed_ext.patches.compatibility import nvidia_flags
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.rules import book

_BASE = "megatron.core.model_parallel_config.ModelParallelConfig"
#: The layout is that of `initialize_model_parallel`, whatever a config says.
_TOPICS = [topic for topic in book.TOPICS if topic is not book.LAYOUT]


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


def _check(config: Any, *flags: str) -> None:
    """Ask the rulebook about the config's fields, together with these of our settings."""
    fields = {name: x for name, x in vars(config).items() if name in config.__dataclass_fields__}
    try:
        site.check(fields | {name: getattr(settings.get(), name) for name in flags}, topics=_TOPICS)
    except ConfigError as error:
        raise ConfigError(f"this {type(config).__name__} cannot run here: {error}") from None


def adapt(config: Any) -> None:
    _check(config, "zero_stage", "dist_train", "tp_2d", "use_nd_matmul")
    args = _Arguments(**vars(config))
    args.no_persist_layer_norm = not getattr(config, "persist_layer_norm", False)
    args.te_rng_tracker = getattr(config, "use_te_rng_tracker", False)
    changes = nvidia_flags.choose_kernels(args)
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
        reason="Turns away from NVIDIA's kernels, and refuses a config that breaks a rule.",
    )
    def adapt_new(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
        adapt(self)
        original(self, *args, **kwargs)

    @patch_set.wrap(
        "megatron.core.transformer.transformer_block.TransformerBlock.__init__",
        reason="Frameworks change a config after it is built.",
    )
    def adapt_changed(original: Call, *args: Any, **kwargs: Any) -> None:
        adapt(bind(original, args, kwargs).arguments["config"])
        original(*args, **kwargs)

    @patch_set.wrap(
        "megatron.core.optimizer.get_megatron_optimizer",
        "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel.__init__",
        reason="Refuses an optimizer's or DDP's config that breaks a rule.",
    )
    def check_configs(original: Call, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if dataclasses.is_dataclass(value) and not hasattr(value, "num_layers"):
                _check(value)
        return original(*args, **kwargs)

    return patch_set
