"""Blocks of attention on emulated NPUs, in real rings of ranks."""

import pytest
import torch

from mindspeed_ext import ops
from mindspeed_ext.ops.masks import BLIND
from tests.context_parallel import cases
from tests.npu_emulator import kernels
from tests.npu_emulator.testing import on_npu, run_ranks

pytestmark = pytest.mark.lane


def _ring():
    groups = cases.groups(1, 2)
    with kernels.recorded() as calls:
        for case in cases.CASES:
            cases.check(case, groups, "npu")
    forward, backward = calls["npu_fusion_attention"], calls["npu_fusion_attention_grad"]
    assert len(forward) == len(backward)
    assert {call.input_layout for call in forward} == {"SBH", "TND"}
    assert {call.sparse_mode for call in forward} == {0, 1, 3, 4}


def test_a_ring_of_fused_blocks_matches_the_formula():
    run_ranks(_ring, 2)


@pytest.mark.parametrize("device", ["npu", "cpu"])
@on_npu
def test_a_blind_query_weighs_nothing_and_gradients_replay_the_dropout(device):
    torch.manual_seed(0)
    zeros = torch.zeros(64, 1, 1, 64, device=device)
    identity, blind = torch.eye(64).view_as(zeros).to(device), (torch.arange(64) == 5)[:, None]
    probs, lse, gradients = ops.attention_block(
        zeros, zeros, identity, scale=1.0, mask=blind.to(device), dropout_p=0.25
    )
    assert (probs == 0).float().mean().item() == pytest.approx(0.26, abs=0.03)
    assert not probs[5].any()
    torch.testing.assert_close(
        lse.view(64, 1).cpu(), torch.where(blind, BLIND, torch.tensor(64).log())
    )
    d_value = gradients(zeros, zeros, identity, probs, lse, identity)[2]
    torch.testing.assert_close(d_value.cpu().squeeze(), probs.cpu().squeeze().T)
