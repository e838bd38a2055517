"""A launch's own keys in a store that outlives it."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from mindspeed_ext.patches.high_availability.store import launch_name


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
