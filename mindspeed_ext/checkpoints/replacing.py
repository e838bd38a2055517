"""Save over existing iteration folders, so that at every moment one whole version can be loaded.

The new version of `iter_N` is written to `new_iter_N`. Two renames swap it in, by way of
`old_iter_N`. An `old_` folder therefore proves that the drafts of its iteration are complete, in
every root that is saved together, and whoever finds one finishes the swap.
"""

import contextlib
import os
import shutil
from pathlib import Path

from mindspeed_ext.errors import ConfigError

_NEW, _OLD = "new_", "old_"
#: The folders whose drafts this process is writing.
_open: set[Path] = set()


def _with(prefix: str, folder: Path) -> Path:
    return folder.with_name(prefix + folder.name)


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
    busy = {_with(_NEW, folder) for folder in _open}
    for prefix in (_OLD, _NEW):
        for leftover in {path for root in roots for path in root.glob(f"{prefix}iter_*")} - busy:
            _remove(leftover)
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
        _remove(_with(_OLD, folder))


def recover(roots: list[Path]) -> None:
    """Finish a swap that was cut short. Any number of processes may do so at once."""
    for name in {path.name for root in roots for path in root.glob(f"{_OLD}iter_*")}:
        _swap([root / name.removeprefix(_OLD) for root in roots])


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


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)
