"""Flags that come after the step which acts on them."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.dist_train.state import is_running
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.utils.flags import flag

#: Flags from which `prepare_args` derives Megatron's arguments.
_PREPARED = (
    "zero_stage",
    "dist_ckpt_optim_dp_reshardable",
    "dist_train",
    "dist_train_config",
    "enable_high_availability",
    "optimizer_replica_num",
    "distributed_optimizer_no_replica",
)


def refuse_after_parsing(parsed: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if late := [flag(n) for n in _PREPARED if n in given and given[n] != parsed.get(n)]:
        raise ConfigError(
            f"repatch cannot change {', '.join(late)}: Megatron's arguments are derived already. "
            "Use its command line."
        )


def warn_of_dropped(usual: Mapping[str, Any], parsed: Mapping[str, Any]) -> None:
    """Before Megatron's arguments, `parsed`, take the place of what `repatch` has set."""
    now = vars(settings.get())
    if lost := [flag(n) for n in usual if now.get(n, usual[n]) not in (usual[n], parsed.get(n))]:
        warnings.warn(
            f"mindspeed_ext: Megatron's command line replaces the earlier {', '.join(lost)}. "
            "Give it there, or call repatch after parsing.",
            stacklevel=1,
        )


class Groups:
    """Remembers the settings under which Megatron's present groups were made."""

    def __init__(self, usual: Mapping[str, Any]) -> None:
        self._usual = {
            name: value
            for name, value in usual.items()
            if name in state.LAYOUT_FLAGS or name.startswith(("hccl_", "dist_train"))
        }
        self._setup: weakref.ref[state.Setup] | None = None
        self._made_under: dict[str, Any] = {}

    def check(self, new: Mapping[str, Any]) -> None:
        """Call this while the settings are still the earlier ones."""
        if is_running() and not new["dist_train"]:
            raise ConfigError(
                "--dist-train cannot be turned off while its groups exist: give it again, "
                "or call destroy_model_parallel first."
            )
        if state.current is None:
            return
        if not (self._setup and self._setup() is state.current):
            self._setup, self._made_under = weakref.ref(state.current), dict(vars(settings.get()))
        made = self._made_under
        if late := [flag(n) for n, off in self._usual.items() if new[n] not in (off, made.get(n))]:
            warnings.warn(
                f"mindspeed_ext: the process groups exist already, and do not follow "
                f"{', '.join(late)} until they are made again.",
                stacklevel=1,
            )
