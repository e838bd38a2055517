import os
import subprocess
import time

import psutil
import pytest
import torch.distributed as dist

from tests.ranks import RankError, run_ranks


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("planted")
        if how == "die" and os.fork():  # its child lives on
            os._exit(1)
    time.sleep(60)


@pytest.mark.parametrize(
    ("how", "message"), [("raise", "(?s)rank 1: .*planted"), ("die", "rank 1: it died")]
)
def test_one_failing_rank_ends_the_run(how, message):
    with pytest.raises(RankError, match=message):
        run_ranks(fail_on_rank_one, 2, how, timeout=30)


def test_silent_ranks_are_named():
    with pytest.raises(RankError, match=r"ranks \[0, 1\] were silent"):
        run_ranks(fail_on_rank_one, 2, "sleep", timeout=0.5)


def start_a_worker():
    return subprocess.Popen(["sleep", "60"]).pid


def test_workers_that_a_rank_started_end_with_it():
    (pid,) = run_ranks(start_a_worker, 1)
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the worker outlived its rank")
