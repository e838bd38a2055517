import os

import pytest

from tests.npu_wheel import call, with_torch_npu

pytestmark = pytest.mark.lane


def buffer_size_of_a_new_group(megabytes):
    import torch
    import torch.distributed as dist
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": megabytes}
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=4)
    group = dist.new_group([0, 1], pg_options=options)
    return group._get_backend(torch.device("npu")).options.hccl_config["hccl_buffer_size"]


def test_each_call_gets_its_own_world_of_real_hccl_groups():
    assert [call(buffer_size_of_a_new_group, size) for size in (64, 8)] == [64, 8]


def divide(by):
    return 1 / by


def die():
    os._exit(3)


def test_failures_reach_the_test():
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        call(divide, 0)
    with pytest.raises(pytest.fail.Exception, match="exit code 3"):
        call(die)


@with_torch_npu(npus=1)
def test_the_stubs_can_report_a_device():
    import torch

    assert torch.npu.is_available()
