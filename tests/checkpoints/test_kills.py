"""Kill ranks and fill the disk; the job goes on from its last finished checkpoint."""

import functools
import os
import random
import resource
import signal
import sys

import pytest

from mindspeed_ext.checkpoints import tracker
from tests.checkpoints.loop import assert_identical, pretrain, wrap
from tests.ranks import RankError
from tests.training.launch import needs_script

pytestmark = needs_script

JOB = "--num-layers 1 --global-batch-size 4 --use-distributed-optimizer --save-interval 1"
_SAVE = "megatron.training.checkpointing.save_checkpoint"


def _watch(root, journal, fatal):
    """Save each iteration twice, so that the second save replaces what the tracker names.

    Each rank lists its points in `journal`: steps, and changes under `root`. `fatal` is the rank
    that dies, and at which of its points.
    """
    rank, points = int(os.environ["RANK"]), []

    def point(name, opened=None):
        with open(journal, "a") as file:
            print(rank, len(points), name, file=file)
        if (rank, len(points)) == fatal:
            if opened:  # die with the file emptied, as just after opening it
                os.close(os.open(opened, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            os.killpg(0, signal.SIGKILL)
        points.append(name)

    def audit(event, args):
        writes = event == "open" and "w" in (args[1] or "")
        if (writes or event in ("os.rename", "os.rmdir")) and str(args[0]).startswith(str(root)):
            point(f"{event} {os.path.relpath(args[0], root)}", args[0] if writes else None)

    def step(original, *args, **kwargs):
        points.clear()
        point("step")
        return original(*args, **kwargs)

    def twice(original, *args, **kwargs):
        original(*args, **kwargs)
        with open(journal.with_suffix(".saved"), "a") as file:
            print(args[0], file=file)
        return original(*args, **kwargs)

    wrap("megatron.training.training.train_step", step)
    wrap(_SAVE, twice)
    sys.addaudithook(audit)


def _draw(journal, count):
    """From one iteration's points; first of all rank 1's, or those at the trackers and the swap."""
    points = {}
    for rank, number, name in (line.split(maxsplit=2) for line in journal.read_text().splitlines()):
        points[int(rank), int(number)] = name
    order = random.Random(5).sample(sorted(points), len(points)) * 2
    crucial = [at for at in points if at[0] == 1]
    crucial = crucial or [at for at, name in points.items() if "latest" in name or "/" not in name]
    chosen = [*crucial, *(at for at in order if at not in crucial)][:count]
    return sorted(chosen, key=order.index)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "kills"), [(1, 16), (2, 4)])
def test_a_job_that_is_killed_ends_as_an_undisturbed_one(tmp_path, corpus, world_size, kills):
    def run(name, fatal, flags=""):
        root = tmp_path / name
        setup = functools.partial(_watch, root, root.with_suffix(".journal"), fatal)
        flags = f"{JOB} --train-iters {kills + 1} --save {root} --load {root} {flags}"
        return pretrain(tmp_path, corpus, flags, world_size, setup)

    whole = run("whole", None, f"--save-interval {kills + 1}")
    points = _draw(tmp_path / "whole.journal", kills)
    assert len(points) == kills
    (saved := tmp_path / "killed.saved").write_text("0\n")
    for fatal in points:
        with pytest.raises(RankError):
            run("killed", fatal)
        latest = (tmp_path / "killed.journal").read_text().splitlines()[-12:]
        assert "{} {} ".format(*fatal) in "".join(latest)
        last = tracker.read(tmp_path / "killed") or 0
        assert last == int(saved.read_text().split()[-1])
    rest = run("killed", None, "--save-interval 100")
    assert min(rest[0].losses) > last > 0
    assert_identical(rest, whole)


def _fill_disk():
    """From the second save of iteration 2 on, no file may outgrow 20 kB."""

    def save(original, iteration, *args, **kwargs):
        original(iteration, *args, **kwargs)
        if iteration == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
            original(iteration, *args, **kwargs)

    wrap(_SAVE, save)


def test_a_full_disk_stops_the_job_and_spares_the_last_checkpoint(tmp_path, corpus):
    job = f"{JOB} --train-iters 3 --save {tmp_path}/saved --load {tmp_path}/saved"
    with pytest.raises(RankError, match="in save_checkpoint"):
        pretrain(tmp_path, corpus, job, 1, _fill_disk)
    assert (tmp_path / "saved" / "mindspeed_ext.new.iter_0000002").is_dir()
    (rest,) = pretrain(tmp_path, corpus, job)
    assert list(rest.losses) == [3]
    assert not list((tmp_path / "saved").glob("mindspeed_ext.*"))
