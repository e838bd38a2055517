"""Rescue checkpoints on disk: SAVE/rescue/LAUNCH/iter_N/*.pt, written without communication."""

import itertools
import os
import pickle
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils._pytree import tree_map_only

from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.errors import ConfigError

#: 2 records more of the job's flags than 1, which is still read.
FORMAT_VERSION = 2
#: A replica takes a file over when its writer has added nothing for this long.
STALL_SECONDS = 5.0
Content = dict[str, Any]


class Incomplete(Exception):
    """A rescue checkpoint lacks a file, cannot be read, or holds values that are not finite."""


def root(save: str | Path) -> Path:
    return Path(save, "rescue")


def iteration_of(folder: Path) -> int:
    return int(folder.name.removeprefix("iter_"))


def newer_than(save: str | Path, iteration: int) -> list[Path]:
    """The rescue checkpoints after `iteration`, complete or not, newest first."""
    folders = (f for f in root(save).glob("*/iter_*") if f.name.removeprefix("iter_").isdigit())
    newer = (folder for folder in folders if iteration_of(folder) > iteration)
    return sorted(newer, key=lambda folder: (iteration_of(folder), folder), reverse=True)


def prune(save: str | Path, running: Path) -> None:
    """Delete what earlier launches left, once an ordinary checkpoint has caught up with it."""
    needed = {folder.parent for folder in newer_than(save, tracker.read(save) or 0)}
    for launch in set(root(save).glob("launch_*")) - needed - {running}:
        shutil.rmtree(launch, ignore_errors=True)


def write_once(folder: Path, files: dict[str, Callable[[], Content]]) -> None:
    """Return once all `files` exist. Of the replicas that hold a file, the first writes it."""
    folder.mkdir(parents=True, exist_ok=True)
    growth: dict[Path, tuple[int, float]] = {}
    while missing := [name for name in files if not (folder / name).exists()]:
        for name in missing:
            if draft := _claim(folder / name, growth):
                _write(draft, files[name](), folder / name)
        time.sleep(0.02)


def _claim(path: Path, growth: dict[Path, tuple[int, float]]) -> BinaryIO | None:
    """A new draft of `path`, unless it is finished or another rank's draft still grows."""
    for attempt in itertools.count():
        draft = path.with_name(f"{path.name}.draft{attempt}")
        try:
            file = draft.open("xb")
        except FileExistsError:
            if _has_stalled(draft, growth):
                continue
            break
        if not path.exists():  # asked last, since finishing a draft frees its name
            return file
        file.close()
        draft.unlink()
        break
    return None


def _has_stalled(draft: Path, growth: dict[Path, tuple[int, float]]) -> bool:
    try:
        size = draft.stat().st_size
    except FileNotFoundError:  # finished or given up just now
        return False
    if draft not in growth or growth[draft][0] != size:
        growth[draft] = size, time.monotonic()
    return time.monotonic() - growth[draft][1] > STALL_SECONDS


def _write(draft: BinaryIO, content: Content, path: Path) -> None:
    try:
        with draft:
            content = tree_map_only(torch.Tensor, _on_host, content)
            torch.save({"version": FORMAT_VERSION, **content}, draft)
            draft.flush()
            os.fsync(draft.fileno())
    except BaseException:
        os.unlink(draft.name)
        raise
    os.replace(draft.name, path)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A view is copied, or all of the buffer under it would be saved."""
    return tensor.detach().to("cpu", copy=tensor.untyped_storage().nbytes() > tensor.nbytes)


def read(path: Path) -> Content:
    """Tensors are mapped, and read from disk only where they are used."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise Incomplete(f"{path.name} is missing") from None
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise Incomplete(f"{path.name} cannot be read ({type(error).__name__})") from error
    version = content.get("version") if isinstance(content, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ConfigError(
            f"{path} has format version {version!r}; "
            f"this mindspeed_ext reads up to version {FORMAT_VERSION}."
        )
    return dict(content)
