"""A launch's own keys in a store that outlives it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext.patches.megatron_fixes.store import launch_name
from tests.ranks import run_ranks


@pytest.mark.lane
def test_each_launch_agrees_on_a_new_name_even_after_one_that_half_started():
    store = dist.HashStore()

    def launch(ranks, seconds=30):
        store.set_timeout(timedelta(seconds=seconds))
        with ThreadPoolExecutor(4) as pool:
            return set(pool.map(lambda rank: launch_name(store, rank, 4), ranks))

    (first,) = launch(range(4))
    with pytest.raises(TimeoutError, match="of 4 ranks"):
        launch([0, 2], 0.2)
    (second,) = launch([3, 2, 1, 0])
    assert first != second


def launch_three_times(port):
    """With the variables that `torchrun --max-restarts 2` sets, and each rank late once."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_MAX_RESTARTS="2")
    rank, sums = dist.get_rank(), []
    for late in (None, 0, 1):
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.2 * (rank == late))
        dist.init_process_group("gloo", timeout=timedelta(seconds=60))
        dist.all_reduce(total := torch.ones(1))
        sums.append(total.item())
    return sums


def test_a_job_without_the_flag_restarts_on_the_same_store():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert run_ranks(launch_three_times, 2, store.port) == [[2, 2, 2]] * 2
