"""Trackers, replacement and damage, on real files."""

import contextlib
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.checkpoints import damage, index, replacing, tracker
from mindspeed_ext.errors import ConfigError


class Crash(BaseException):
    pass


@contextlib.contextmanager
def crash_at(number):
    """End the block just before its change to the file system with that number."""
    left = iter(range(number))

    def counted(function):
        def call(*args, **kwargs):
            if next(left, None) is None:
                raise Crash
            return function(*args, **kwargs)

        return call

    changes = {name: counted(getattr(Path, name)) for name in ("rename", "mkdir", "write_text")}
    with (
        contextlib.suppress(Crash),
        mock.patch.multiple(Path, **changes),
        mock.patch("os.unlink", counted(os.unlink)),
    ):
        yield


@given(st.integers(1, 3), st.lists(st.tuples(st.integers(0, 30), st.booleans()), max_size=4))
def test_folders_hold_one_whole_version_however_replacements_end(roots, attempts):
    with tempfile.TemporaryDirectory() as top:
        folders = [tracker.folder(Path(top, str(root)), 7) for root in range(roots)]
        names = [Path(folder, name) for folder in folders for name in "ab"]
        for path in names:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("0")
        for version, (fatal, loads) in enumerate([*attempts, (100, True)], start=1):
            with crash_at(fatal):
                replacing.make_drafts(folders)
                for path in names:
                    Path(path.parents[1], "new_iter_0000007", path.name).write_text(str(version))
                replacing.publish(folders)
            if loads:
                replacing.recover([folder.parent for folder in folders])
                (found,) = {path.read_text() for path in names}
        assert found == str(version)
        assert sorted(Path(top).glob("*/*")) == folders


def test_a_full_disk_leaves_the_tracker_as_it_was(tmp_path):
    tracker.write(tmp_path / tracker.NAME, b"4")
    (tmp_path / f"{tracker.NAME}.new").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        tracker.write(tmp_path / tracker.NAME, b"6")
    assert tracker.read(tmp_path) == 4


@pytest.mark.parametrize("content", [b"", b"-1", b"4x", b"\xff"])
def test_a_damaged_tracker_is_refused_by_name(tmp_path, content):
    (tmp_path / tracker.NAME).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{tracker.NAME} should hold an iteration number"):
        tracker.read(tmp_path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    dcp.save({"w": torch.ones(3, 5), "n": 1}, checkpoint_id=folder, no_dist=True)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (folder / "mp_rank_00").mkdir()
    torch.save(torch.ones(9), folder / "mp_rank_00" / "model_optim_rng.pt")
    return folder


@given(st.integers(0, 3), st.floats(0, 1, exclude_max=True))
def test_a_file_that_is_cut_anywhere_is_named(whole, which, fraction):
    assert damage.find(whole) is None
    with tempfile.TemporaryDirectory() as top:
        folder = shutil.copytree(whole, Path(top, "copy"))
        path = sorted(path for path in folder.rglob("*") if path.is_file())[which]
        os.truncate(path, int(path.stat().st_size * fraction))
        assert damage.find(folder).startswith(f"{path} is truncated")


def test_reading_the_index_calls_nothing_that_it_names(whole, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    assert index.read(whole).shapes == {"w": (3, 5)}
    (tmp_path / index.NAME).write_bytes(pickle.dumps(Call()))
    assert "damaged" in damage.find(tmp_path)
    assert not (tmp_path / "called").exists()
