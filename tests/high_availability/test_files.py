"""Rescue checkpoints on disk."""

import itertools
import os
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.high_availability import files, pieces


def test_replicas_write_each_file_once(tmp_path):
    written = []

    def content(name):
        return lambda: written.append(name) or {"view": torch.arange(100_000)[5:7]}

    wanted = {name: content(name) for name in ("a.pt", "b.pt")}
    threads = [threading.Thread(target=files.write_once, args=(tmp_path, wanted)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(written) == sorted(path.name for path in tmp_path.iterdir()) == list(wanted)
    assert files.read(tmp_path / "a.pt")["view"].tolist() == [5, 6]
    assert (tmp_path / "a.pt").stat().st_size < 10_000


def test_a_stalled_writer_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "STALL_SECONDS", 0.1)
    (tmp_path / "a.pt.draft0").write_bytes(b"PK")
    files.write_once(tmp_path, {"a.pt": lambda: {"value": 1}})
    assert files.read(tmp_path / "a.pt")["value"] == 1


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(Exception, match=r"pickle|local object"):
        files.write_once(tmp_path, {"a.pt": lambda: {"value": lambda: 0}})
    assert not list(tmp_path.iterdir())


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_damaged_foreign_and_newer_files_are_not_read(tmp_path):
    files.write_once(tmp_path, {"a.pt": lambda: {"value": torch.ones(1000)}})
    whole = (path := tmp_path / "a.pt").read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(files.Incomplete, match=r"a\.pt"):
            files.read(path)
    torch.save({"version": 1, "value": Planted(tmp_path / "ran")}, path)
    with pytest.raises(files.Incomplete):
        files.read(path)
    assert not (tmp_path / "ran").exists()
    torch.save({"version": 3}, path)
    with pytest.raises(ConfigError, match="format version 3"):
        files.read(path)


def test_only_what_an_ordinary_checkpoint_covers_is_pruned(tmp_path):
    root = files.root(tmp_path)
    for launch, iteration in (("old", 4), ("new", 7), ("running", 5)):
        tracker.folder(root / f"launch_{launch}", iteration).mkdir(parents=True)
    (root / "notes").mkdir()
    (tmp_path / tracker.NAME).write_text("5")
    files.prune(tmp_path, root / "launch_running")
    assert {path.name for path in root.iterdir()} == {"launch_new", "launch_running", "notes"}
    assert list(map(files.iteration_of, files.newer_than(tmp_path, 4))) == [7, 5]


@given(st.sets(st.integers(1, 23)), st.integers(0, 23), st.integers(1, 24))
def test_any_run_can_be_cut_from_any_shards(borders, start, length):
    whole, edges = torch.arange(24.0), [0, *sorted(borders), 24]
    saved = [
        pieces.piece((4, 6), a, whole[a:b], {"exp_avg": -whole[a:b], "step": torch.tensor(3.0)})
        for a, b in itertools.pairwise(edges)
    ]
    wanted = whole[start : start + length]
    state = pieces.cut("weight", saved[::-1], (4, 6), start, wanted)
    assert torch.equal(state["param"], wanted)
    assert torch.equal(state["exp_avg"], -wanted)
    assert state["step"] == 3
