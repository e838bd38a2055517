"""The file that names a folder's last finished iteration."""

import os
from pathlib import Path

from mindspeed_ext.errors import ConfigError

NAME = "latest_checkpointed_iteration.txt"
#: megatron-core 0.21 writes this one first, and prefers it.
STATE_NAME = "latest_train_state.pt"


def folder(root: str | Path, iteration: int) -> Path:
    return Path(root, f"iter_{iteration:07d}")


def _draft(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def write(path: Path, content: bytes) -> None:
    """A crash or a full disk leaves either the old content or the new."""
    with _draft(path).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    _draft(path).replace(path)


def read(root: str | Path) -> int | None:
    """The iteration; 0 for converted ("release") weights, and None without a tracker."""
    path = Path(root, NAME)
    if not path.exists():
        return None
    try:
        text = path.read_bytes().strip()
    except OSError as error:
        raise ConfigError(f"{path} should hold an iteration number: {error}") from None
    if not (text.isdigit() or text == b"release"):
        raise ConfigError(f"{path} should hold an iteration number, and holds {text[:40]!r}")
    return int(text) if text.isdigit() else 0


def prepare(root: Path, writes_tracker: bool) -> None:
    """On every rank. If no save has finished, leave a sign that this is why there is no tracker."""
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot save to {root}: {error}") from None
    if writes_tracker and not (root / NAME).exists():
        _draft(root / NAME).touch()


def refuse_lost(root: Path, saved: list[Path]) -> None:
    """Starting afresh beside the iteration folders `saved` would end by overwriting them."""
    signs = root / NAME, root / STATE_NAME, _draft(root / NAME)
    if saved and not any(sign.exists() for sign in signs):
        raise ConfigError(
            f"{root} holds {max(saved)} but no {NAME}. To resume, write the iteration to that "
            "file or pass --ckpt-step; to start afresh, load from another folder."
        )
