"""Send Megatron's writes to the draft, and commit a save as Megatron moves its trackers."""

import builtins
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import replacing, tracker
from mindspeed_ext.dist_train import state
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.checkpoints.context import MODULE
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_IN_PLACE = "Megatron rewrites its tracker in place, where a kill or a full disk leaves it empty."


@PATCHES.wrap(f"{MODULE}.get_checkpoint_name", reason="A second version is written to a draft.")
def redirect_to_draft(original: Call, *args: Any, **kwargs: Any) -> str:
    return replacing.redirect(original(*args, **kwargs))


@PATCHES.wrap(
    "megatron.training.wandb_utils.on_save_checkpoint_success",
    reason="The W&B log would record the draft's name.",
    until="0.21",
)
def record_final_name(original: Call, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(replacing.final_name(path), *args, **kwargs)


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


@PATCHES.wrap(
    f"{MODULE}.open_file",
    reason=_IN_PLACE,
    since=changes.OPEN_FILE,
    until=changes.MAYBE_MSC,
    aliases=False,
)
def open_file(original: Call, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if mode == "w" and Path(path).name == tracker.NAME and Path(path).parent.is_dir():
        return _writing_tracker(Path(path))
    return original(path, mode, *args, **kwargs)


@PATCHES.replace(f"{MODULE}.open", reason=_IN_PLACE, until=changes.OPEN_FILE, create=True)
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


PATCHES.replace(f"{MODULE}.maybe_msc", reason=_IN_PLACE, since=changes.MAYBE_MSC, aliases=False)(
    _Storage()
)
PATCHES.replace(f"{MODULE}.shutil", reason=_IN_PLACE, since="0.21", aliases=False)(_Shutil())
