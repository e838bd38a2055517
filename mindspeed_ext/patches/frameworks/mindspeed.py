"""All that we use of MindSpeed: whether its adaptor is loaded, and that adaptor's `repatch`."""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet, targets

PATCHES = PatchSet()
ADAPTOR = "mindspeed.megatron_adaptor"
REPATCH = f"{ADAPTOR}.repatch"


def _is_real(spec: ModuleSpec | None) -> bool:
    """Not the module that `mindspeed_ext.as_mindspeed` puts under that name."""
    ours = Path(__file__).parents[2]
    return spec is not None and not Path(spec.origin or "").is_relative_to(ours)


def is_loaded() -> bool:
    return _is_real(getattr(sys.modules.get(ADAPTOR), "__spec__", None))


def repatch(mapping: dict[str, Any]) -> None:
    from megatron.core import parallel_state

    before = parallel_state.get_nccl_options
    sys.modules[ADAPTOR].repatch(mapping)
    # Modules that imported the name keep the old function, and their groups would miss our options.
    targets.rebind([(before, parallel_state.get_nccl_options)], targets.modules_since(None))


def is_megatrons(name: str) -> bool:
    """Whether a flag that we declare for programs without a parser is Megatron's own."""
    return name == "use_flash_attn"


class _TooLate(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        raise ConfigError(
            f"{ADAPTOR} is imported after mindspeed_ext.megatron_adaptor, and both would adapt "
            "the device. Import MindSpeed's first, or only one of the two."
        )


@PATCHES.wrap(
    "importlib.machinery.PathFinder.find_spec",
    reason="MindSpeed's adaptor cannot go on top of ours.",
)
def refuse_late_adaptor(
    original: Call, cls: type[PathFinder], fullname: str, *args: Any, **kwargs: Any
) -> ModuleSpec | None:
    spec = original(cls, fullname, *args, **kwargs)
    if fullname == ADAPTOR and spec and _is_real(spec):
        spec.loader = _TooLate(fullname, str(spec.origin))
    return spec
