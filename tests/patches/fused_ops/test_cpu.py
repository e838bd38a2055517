import platform
import resource

import pytest
import torch

from mindspeed_ext import settings
from tests.patches.fused_ops.levels import build, in_rank

PAGES = 1 << 14


def _faults_of_a_repeated_allocation(level):
    with settings.override(optimization_level=level):
        build()
    faults = []
    for _ in range(8):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(PAGES * resource.getpagesize(), dtype=torch.uint8)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(faults)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_freed_memory_is_reused_from_level_1():
    stock, tuned = (in_rank(_faults_of_a_repeated_allocation, level) for level in (0, 1))
    assert tuned < 8 < stock
