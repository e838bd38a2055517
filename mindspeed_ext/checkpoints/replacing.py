"""Save over existing iteration folders, so that at every moment one whole version can be loaded.

The new version of `iter_N` is written to a draft. Two renames swap it in, by way of a folder for
the old version. Such a folder therefore proves that the drafts of its iteration are complete, in
every root that is saved together, and whoever finds one finishes the swap.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from mindspeed_ext.errors import ConfigError

#: Folders of these names are deleted, so they must be ones that nobody else would choose.
_NEW, _OLD = "mindspeed_ext.new.", "mindspeed_ext.old."
#: What a save puts into an iteration's folder. Anything else there is the user's.
_SAVED = re.compile(
    r".*\.distcp|mp_rank_[\d_]+|rng|\.metadata(\.tmp)?|(metadata|integrity)\.json"
    r"|(common|train_state)\.pt|run_config\.yaml"
)
#: The folders whose drafts this process is writing.
_open: set[Path] = set()


def _with(prefix: str, folder: Path) -> Path:
    return folder.with_name(prefix + folder.name)


def _having(prefix: str, roots: list[Path]) -> set[Path]:
    """The iteration folders that have a version under `prefix`."""
    found = (path for root in roots for path in root.glob(f"{prefix}iter_*"))
    folders = (path.with_name(path.name.removeprefix(prefix)) for path in found)
    return {folder for folder in folders if re.fullmatch(r"iter_\d+", folder.name)}


def redirect(path: str | Path) -> str:
    """Where to write `path` now: in its folder's draft, if that has one."""
    for folder in _open:
        if Path(path).is_relative_to(folder):
            return str(_with(_NEW, folder) / Path(path).relative_to(folder))
    return str(path)


def final_name(path: str) -> str:
    """The reverse of `redirect`."""
    return path.replace(f"{os.sep}{_NEW}iter_", f"{os.sep}iter_")


def begin(folders: list[Path]) -> None:
    """On every rank: give a draft to each of `folders` that is in use.

    Where ranks do not share a file system, one rank cannot swap for all, and none gets a draft.
    """
    import torch
    import torch.distributed as dist

    first = dist.get_rank() == 0
    if first:
        make_drafts(folders)
    dist.barrier()
    drafted = [folder for folder in folders if _with(_NEW, folder).is_dir()]
    counts = torch.tensor([len(drafted), -len(drafted)], device=torch.cuda.current_device())
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    if counts.sum().item() == 0:
        _open.update(drafted)
    elif first:
        for folder in drafted:
            _with(_NEW, folder).rmdir()


def make_drafts(folders: list[Path]) -> None:
    roots = [folder.parent for folder in folders]
    recover(roots)
    for folder in _having(_OLD, roots):
        _drop_old(folder)
    for folder in _having(_NEW, roots) - _open:
        shutil.rmtree(_with(_NEW, folder))
    for folder in folders:
        if folder.is_dir() and any(folder.iterdir()):
            _with(_NEW, folder).mkdir()


def end(folders: list[Path]) -> None:
    """Stop redirecting."""
    _open.difference_update(folders)


def publish(folders: list[Path]) -> None:
    """On one rank, once all have finished writing: put the drafts in their folders' place."""
    _swap(folders)
    end(folders)
    for folder in folders:
        _drop_old(folder)


def recover(roots: list[Path]) -> None:
    """Finish a swap that was cut short. Any number of processes may do so at once."""
    for name in {folder.name for folder in _having(_OLD, roots)}:
        _swap([root / name for root in roots])


def _swap(folders: list[Path]) -> None:
    for folder in folders:
        draft, old = _with(_NEW, folder), _with(_OLD, folder)
        if not draft.is_dir():
            continue
        # If another process is ahead, these fail: a rename never replaces a folder with content.
        with contextlib.suppress(OSError):
            folder.rename(old)
        try:
            draft.rename(folder)
        except OSError as error:
            if draft.exists():
                raise ConfigError(f"{draft} must take the place of {folder}: {error}") from None
            if not folder.exists():  # it was so far ahead that we set the new version aside
                old.rename(folder)


def _drop_old(folder: Path) -> None:
    """The user's own files move over to the new version. What a link points to stays whole."""
    old = _with(_OLD, folder)
    if old.is_symlink():
        old.unlink()
    elif old.exists():
        for entry in list(old.iterdir()):
            if not (_SAVED.fullmatch(entry.name) or os.path.lexists(folder / entry.name)):
                folder.mkdir(exist_ok=True)
                entry.rename(folder / entry.name)
        shutil.rmtree(old)
