"""Offloading on the emulated NPU."""

import pytest
import torch

from tests.npu_emulator.testing import on_npu


@pytest.mark.lane
@on_npu
def test_offloaded_state_stays_on_the_host_and_is_updated_there():
    from tests.patches.sharded_optimizer.test_cpu_adam import RATES, offloading

    for overlap in (False, True):
        reference = torch.arange(8.0)
        moved, kept = reference.npu(), reference.npu()
        ours = offloading([moved, kept], 0.5, overlap)
        reference.grad = torch.ones(8)
        moved.decoupled_grad = kept.decoupled_grad = reference.grad.npu()
        ours.step()
        ours.load_state_dict(ours.state_dict())
        torch.optim.AdamW([reference], **RATES).step()
        torch.testing.assert_close(moved.cpu(), reference)
        assert {tensor.device.type for tensor in ours.state[moved].values()} == {"cpu"}
        assert ours.state[kept]["exp_avg"].device.type == "npu"
        assert ours.state[moved]["master_param"].is_pinned()
        assert [state["step"] for state in ours.state.values()] == [1, 1]
