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
        (notes := folders[0] / "notes.txt").write_text("the user's")
        for version, (fatal, loads) in enumerate([*attempts, (100, True)], start=1):
            with crash_at(fatal):
                replacing.make_drafts(folders)
                for path in names:
                    Path(path.parents[1], "mindspeed_ext.new.iter_0000007", path.name).write_text(
                        str(version)
                    )
                replacing.publish(folders)
            if loads:
                replacing.recover([folder.parent for folder in folders])
                (found,) = {path.read_text() for path in names}
        assert found == str(version)
        assert notes.read_text() == "the user's"
        assert sorted(Path(top).glob("*/*")) == folders


def _replace(folder, name):
    replacing.make_drafts([folder])
    (folder.with_name(f"mindspeed_ext.new.{folder.name}") / name).touch()
    replacing.publish([folder])


def test_replacing_deletes_only_the_earlier_save(tmp_path):
    folder = tracker.folder(tmp_path, 7)
    beside = ["old_iter_0000007", "new_iter_0000007", "mindspeed_ext.old.iter_0000007.copy"]
    kept = [folder / "exported" / "w", *(tmp_path / name / "w" for name in beside)]
    for path in [*kept, folder / "__1_0.distcp", folder / "rng" / "r.pt"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    _replace(folder, "__0_0.distcp")
    assert set(filter(Path.is_file, tmp_path.rglob("*"))) == {*kept, folder / "__0_0.distcp"}


def test_replacing_a_link_spares_what_it_points_to(tmp_path):
    (archive := tmp_path / "archive").mkdir()
    (archive / "common.pt").touch()
    (folder := tracker.folder(tmp_path, 7)).symlink_to(archive)
    _replace(folder, ".metadata")
    assert (os.listdir(archive), os.listdir(folder)) == (["common.pt"], [".metadata"])


def test_a_reader_that_is_overtaken_by_the_writer_leaves_the_new_version_in_place(tmp_path):
    (folder := tracker.folder(tmp_path, 7)).mkdir()
    (folder / "common.pt").touch()
    replacing.make_drafts([folder])
    (tmp_path / f"mindspeed_ext.new.{folder.name}" / ".metadata").touch()
    folder.rename(tmp_path / f"mindspeed_ext.old.{folder.name}")
    rename = Path.rename

    def late(*args):
        with mock.patch.object(Path, "rename", rename):
            if not folder.exists() and args[0] == folder:
                replacing.publish([folder])
        return rename(*args)

    with mock.patch.object(Path, "rename", late):
        replacing.recover([tmp_path])
    assert sorted(tmp_path.rglob("*")) == [folder, folder / ".metadata"]


def test_saving_into_a_file_is_refused_on_any_rank(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot save to .*file"):
        tracker.prepare(tmp_path / "file", writes_tracker=False)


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
    assert "it holds posix.mkdir" in damage.find(tmp_path)
    assert not (tmp_path / "called").exists()
