"""The one entry that we add to `fsdp_dtensor` checkpoints: fp16's dynamic loss scale.

Its key holds its format, which is thus known before any value is read. The values are tensors.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.log import say

FORMAT = 1
_KEY = f"loss_scale_format_{FORMAT}"
_SAVED_KEY = re.compile(r"optimizer\.(?:\d+\.)?loss_scale_format_(\w+)\.")


def entry(scaler: Any) -> dict[str, Any]:
    """What to add to the optimizer's state: nothing for a constant scale, or none."""
    values = scaler.state_dict() if scaler else None
    return {_KEY: {name: torch.as_tensor(v) for name, v in values.items()}} if values else {}


def restore(scaler: Any, state: dict[str, Any]) -> None:
    if values := state.get(_KEY):
        counters = {name: int(value) for name, value in values.items() if name != "scale"}
        scaler.load_state_dict(values | counters)


def fit_request(template: dict[Any, Any], saved_keys: Iterable[str]) -> None:
    """Refuse an unknown format. If no scale was saved, take it out of the optimizer's template."""
    parts = (template, *template.values())  # one optimizer's, or a chain's
    asking = [part for part in parts if isinstance(part, dict) and _KEY in part]
    formats = {found[1] for found in map(_SAVED_KEY.match, saved_keys) if found}
    if asking and (unknown := formats - {str(FORMAT)}):
        raise ConfigError(
            f"the checkpoint's loss scale has format {min(unknown)}, and this mindspeed_ext "
            f"reads {FORMAT}. Upgrade it, or pass --no-load-optim."
        )
    if asking and not formats:
        say("The checkpoint has no loss scale, so it starts at --initial-loss-scale.")
        for part in asking:
            del part[_KEY]
