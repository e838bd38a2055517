"""The sharded optimizer against the real torch_npu wheel, whose kernels compute nothing here."""

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext.patches import release
from tests.npu_wheel import call, with_torch_npu


@pytest.mark.lane
@with_torch_npu(npus=1)
def test_offloaded_state_stays_on_the_host_and_is_updated_there():
    from tests.patches.sharded.test_host_adam import RATES, offloading

    for overlap in (False, True):
        twin = torch.arange(8.0)
        moved, kept = twin.npu(), twin.npu()
        ours = offloading([moved, kept], 0.5, overlap)
        twin.grad = torch.ones(8)
        moved.decoupled_grad = kept.decoupled_grad = twin.grad.npu()
        ours.step()
        ours.load_state_dict(ours.state_dict())
        torch.optim.AdamW([twin], **RATES).step()
        torch.testing.assert_close(moved.cpu(), twin)
        assert {tensor.device.type for tensor in ours.state[moved].values()} == {"cpu"}
        assert ours.state[kept]["exp_avg"].device.type == "npu"
        assert ours.state[moved]["master_param"].is_pinned()
        assert [state["step"] for state in ours.state.values()] == [1, 1]


def step_under(**fields):
    from mindspeed_ext import megatron_adaptor  # noqa: F401
    from tests.patches.sharded import runs

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    run = runs.trainer(runs.job(world_size=1, microbatches=1, layout=runs.BF16, **fields))
    run.forward_backward(0)
    run.optimizer.step()
    return {state["exp_avg"].device.type for state in run.optimizer.optimizer.state.values()}


@pytest.mark.slow
def test_megatron_takes_a_step_with_offloading():
    offload = {"optimizer_cpu_offload": True}
    assert call(step_under, flags={"zero_stage": 1}, optimizer=offload, npus=1) == {"cpu"}


@pytest.mark.slow
@pytest.mark.skipif(not release.at_least("0.16"), reason="needs Megatron-FSDP")
def test_megatron_takes_a_step_at_stage_2():
    assert call(step_under, flags={"zero_stage": 2}, npus=1) == {"npu"}
