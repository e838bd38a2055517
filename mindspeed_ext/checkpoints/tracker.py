"""The file that names a folder's last finished iteration."""

import os
from collections.abc import Iterable
from pathlib import Path

from mindspeed_ext.errors import ConfigError

NAME = "latest_checkpointed_iteration.txt"
#: megatron-core 0.21 writes this one first. It counts only where the other is missing.
STATE_NAME = "latest_train_state.pt"
RELEASE = "release"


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


def _text(root: str | Path) -> str | None:
    path = Path(root, NAME)
    if not os.path.lexists(path):
        return None
    try:
        text = path.read_bytes().strip()
    except OSError as error:
        raise ConfigError(f"{path} should hold an iteration number: {error}") from None
    if not (text.isdigit() or text == RELEASE.encode()):
        raise ConfigError(f"{path} should hold an iteration number, and holds {text[:40]!r}")
    return text.decode()


def read(root: str | Path) -> int | None:
    """The iteration; 0 for converted ("release") weights, and None without a tracker."""
    if (text := _text(root)) is None:
        return None
    return 0 if text == RELEASE else int(text)


def latest(root: Path) -> str | None:
    """An iteration or "release", by either tracker."""
    import torch

    text, path = _text(root), root / STATE_NAME
    if text or not os.path.lexists(path):
        return text
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return RELEASE if state.get("release") else str(int(state["step"]))
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"{path} is damaged; write the iteration to {root / NAME}") from error


def prepare(root: Path, writes_tracker: bool, sub_models: Iterable[str] = ()) -> None:
    """On every rank. Before the first save, leave a sign that this is why there is no tracker."""
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot save to {root}: {error}") from None
    if writes_tracker and not (root / NAME).exists():
        trained = any(_text(root / name) not in (None, RELEASE) for name in sub_models)
        if not (trained or any(root.glob("iter_*"))):
            _draft(root / NAME).touch()


def in_first_save(root: Path) -> bool:
    """Whether the iteration folders under `root` are the remains of a save that never finished."""
    return os.path.exists(_draft(root / NAME)) and not os.path.exists(root / NAME)
