"""Let Megatron import without triton, and keep it from CUDA-only packages on other devices."""

import builtins
import importlib.util
import typing
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

import typing_extensions

from mindspeed_ext import device
from mindspeed_ext.device import usable
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()

if not hasattr(typing, "override"):
    PATCHES.replace(
        "typing.override", reason="Used by Megatron, new in Python 3.12.", since="0.17", create=True
    )(typing_extensions.override)

#: Modules, by prefix, that import triton unguarded and that Megatron imports whatever the job.
_NEED_TRITON = tuple(
    f"megatron.core.{name}"
    for name in (
        "inference.contexts.attention_context.triton.tensor_ops",
        "inference.sampling.request_seed_noise",
        "ssm.ops.",
        "transformer.custom_layers.batch_invariant_kernels",
        "transformer.moe.ops.paged_stash",
        "transformer.moe.ops.virtual_expert_triton",
        "transformer.moe.paged_stash",
    )
)
_NEED_TE = ("megatron.core.models.vision.vit_layer_specs", "megatron.core.models.multimodal.llava")
_CUDA_ONLY = ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")


class _AbsentTriton(ModuleType):
    """Enough of triton to define kernels. Launching one is an error."""

    __version__ = "0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_AbsentTriton":
        return self

    def __getitem__(self, grid: Any) -> NoReturn:
        raise ConfigError("this Megatron option launches a triton kernel; triton is not installed")


class _AbsentLayers(ModuleType):
    """Enough of Megatron's Transformer Engine layers to name them. Building one is an error."""

    def __getattr__(self, name: str) -> type:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise ConfigError(f"{name} needs transformer_engine on CUDA")

        return type(name, (), {"__init__": refuse})


class _WithStandIn(SourceFileLoader):
    """Only this module sees the stand-in: torch and Megatron's own checks must find nothing."""

    stand_in: ModuleType

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        super().exec_module(module)

    def _import(self, name: str, *args: Any, **kwargs: Any) -> ModuleType:
        if f"{name}.".startswith(f"{self.stand_in.__name__}."):
            return self.stand_in
        return builtins.__import__(name, *args, **kwargs)


def _find_spec(
    importers: tuple[str, ...],
    stand_in: ModuleType,
    original: Call,
    cls: type[PathFinder],
    fullname: str,
    *args: Any,
    **kwargs: Any,
) -> ModuleSpec | None:
    spec = original(cls, fullname, *args, **kwargs)
    if fullname.startswith(importers) and spec and spec.origin:
        spec.loader = _WithStandIn(fullname, spec.origin)
        spec.loader.stand_in = stand_in
    return spec


def _hide_cuda_only(
    original: Call, cls: type[PathFinder], fullname: str, *args: Any, **kwargs: Any
) -> ModuleSpec | None:
    return None if fullname in _CUDA_ONLY else original(cls, fullname, *args, **kwargs)


_FIND_SPEC = "importlib.machinery.PathFinder.find_spec"
if importlib.util.find_spec("triton") is None:
    PATCHES.wrap(_FIND_SPEC, reason="Some modules import triton unguarded.", since="0.16")(
        partial(_find_spec, _NEED_TRITON, _AbsentTriton("triton"))
    )
if not usable("transformer_engine"):
    PATCHES.wrap(_FIND_SPEC, reason="CLIP and LLaVA import Transformer Engine.", until="0.16")(
        partial(_find_spec, _NEED_TE, _AbsentLayers("megatron.core.extensions.transformer_engine"))
    )
if device.current().name != "cuda" and any(map(importlib.util.find_spec, _CUDA_ONLY)):
    PATCHES.wrap(
        _FIND_SPEC, reason="Megatron would use Transformer Engine and apex, which need CUDA."
    )(_hide_cuda_only)
