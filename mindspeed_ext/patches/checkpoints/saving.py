"""Megatron's saves, made safe against a kill or a full disk at any moment."""

import builtins
import importlib.util
import io
import logging
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import replacing, tracker
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
MODULE = "megatron.training.checkpointing"
_IN_PLACE = "It rewrites its tracker in place, where a kill or a full disk leaves it empty."
#: The folders that this process has saved to.
_saved: set[Path] = set()


def check_async(args: Namespace) -> None:
    """Megatron would fail on an import, after it has set up the job."""
    flag = vars(args).get
    if not (flag("async_save") and release.at_least("0.19")):
        return
    has_own = not release.at_least("0.21")
    if has_own and (flag("async_strategy") == "mcore" or not flag("use_persistent_ckpt_worker")):
        return
    if not importlib.util.find_spec("nvidia_resiliency_ext"):
        raise ConfigError(
            f"--async-save on megatron-core {release.version()} needs nvidia-resiliency-ext, "
            "which is made for CUDA and is not installed. Leave the flag out."
        )


def destination(given: dict[str, Any]) -> Path | None:
    """The folder of a `save_checkpoint` call, if it is an ordinary iteration on a file system."""
    root = given.get("save") or getattr(settings.get(), "save", None)
    if not root or "://" in str(root) or given["non_persistent_ckpt"] or given.get("release"):
        return None
    return tracker.folder(root, given["iteration"])


@PATCHES.wrap(
    f"{MODULE}.save_checkpoint",
    reason="It writes over an iteration's folder, even the one that its tracker names.",
    when=lambda: not state.is_on(),
    order=-1,
)
def keep_earlier_version(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist
    from megatron.training.async_utils import maybe_finalize_async_save

    folder = destination(bind(original, args, kwargs).arguments)
    if folder is None or not dist.is_initialized():
        return original(*args, **kwargs)
    if folder in _saved:
        maybe_finalize_async_save(blocking=True)
    _saved.add(folder)
    first = dist.get_rank() == 0
    tracker.prepare(folder.parent, first)
    replacing.begin([folder])
    try:
        return original(*args, **kwargs)
    finally:
        if not (first and settings.get().async_save):  # which goes on until it moves the tracker
            replacing.end([folder])


@PATCHES.wrap(f"{MODULE}.get_checkpoint_name", reason="A second version is written to a draft.")
def in_draft(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    return replacing.redirect(original(*args, **kwargs))


@PATCHES.wrap(
    "megatron.training.wandb_utils.on_save_checkpoint_success",
    reason="It would record the draft's name.",
    until="0.21",
)
def record_final_name(original: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
    return original(replacing.final_name(path), *args, **kwargs)


def _is_not_overwrite_warning(record: logging.LogRecord) -> bool:
    return "Overwriting old incomplete" not in str(record.msg)


@PATCHES.wrap(
    f"{MODULE}.save_checkpoint",
    reason="It takes any file in a new folder, ours too, for the remains of a corrupt checkpoint.",
)
def expect_own_files(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    logger = logging.getLogger("megatron.core.dist_checkpointing.serialization")
    logger.addFilter(_is_not_overwrite_warning)
    try:
        return original(*args, **kwargs)
    finally:
        logger.removeFilter(_is_not_overwrite_warning)


def _commit(path: Path, content: bytes, folder: Path) -> None:
    if not state.is_on():  # where sub-models publish together
        replacing.publish([folder])
    tracker.write(path, content)


@contextmanager
def _writing_tracker(path: Path) -> Iterator[io.StringIO]:
    yield (buffer := io.StringIO())
    text = buffer.getvalue()
    folder = tracker.folder(path.parent, int(text)) if text.isdigit() else path.parent / text
    _commit(path, text.encode(), folder)


@PATCHES.wrap(f"{MODULE}.open_file", reason=_IN_PLACE, since="0.13", until="0.19", aliases=False)
def open_file(original: Callable[..., Any], path: Any, mode: str = "r", **kwargs: Any) -> Any:
    if mode == "w" and Path(path).name == tracker.NAME and Path(path).parent.is_dir():
        return _writing_tracker(Path(path))
    return original(path, mode, **kwargs)


@PATCHES.replace(f"{MODULE}.open", reason=_IN_PLACE, until="0.13", create=True)
def open_builtin(*args: Any, **kwargs: Any) -> Any:
    return open_file(builtins.open, *args, **kwargs)


class _Storage:
    """Megatron's `maybe_msc`, but for the tracker."""

    def __getattr__(self, name: str) -> Any:
        from megatron.core.msc_utils import maybe_msc

        return getattr(maybe_msc, name)

    def open(self, *args: Any, **kwargs: Any) -> Any:
        return open_file(self.__getattr__("open"), *args, **kwargs)


class _Shutil:
    """`shutil`, but for the copy that serves as a second tracker."""

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def copy(self, source: str, target: str) -> Any:
        if Path(target).name != tracker.STATE_NAME:
            return shutil.copy(source, target)
        folder = Path(replacing.final_name(source)).parent
        return _commit(Path(target), Path(source).read_bytes(), folder)


PATCHES.replace(f"{MODULE}.maybe_msc", reason=_IN_PLACE, since="0.19", aliases=False)(_Storage())
PATCHES.replace(f"{MODULE}.shutil", reason=_IN_PLACE, since="0.21", aliases=False)(_Shutil())
