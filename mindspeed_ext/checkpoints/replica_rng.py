"""The one file that we add to Megatron's checkpoints: a rank's RNG states."""

from pathlib import Path
from typing import Any

import torch

from mindspeed_ext.checkpoints import rng_state
from mindspeed_ext.errors import ConfigError

FORMAT = 1


def path(folder: Path, pp: int, tp: int, replica: int) -> Path:
    return folder / "rng" / f"pp{pp}_tp{tp}_replica{replica}.pt"


def write(file: Path, states: dict[str, Any]) -> None:
    sizes, packed = rng_state.pack(states)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        torch.save({"format": FORMAT, "sizes": sizes, "packed": packed}, opened)


def read(file: Path) -> dict[str, Any]:
    """The arguments of `rng_state.restore`. Only tensors and plain values are unpickled."""
    try:
        record = torch.load(file, weights_only=True)
        version = record.pop("format")
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"{file} is truncated, damaged or missing") from error
    if version != FORMAT:
        raise ConfigError(
            f"{file} has format {version}, and this mindspeed_ext reads {FORMAT}. "
            "Upgrade it, or pass --no-load-rng."
        )
    return dict(record)
