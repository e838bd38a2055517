"""Blocks of attention on the NPU body, over the reference kernels, in real rings of ranks."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext import ops
from mindspeed_ext.local_ranks import loopback_environment
from mindspeed_ext.ops.masks import BLIND
from tests.npu_wheel import with_torch_npu
from tests.ops.npu import reference
from tests.parallel.attention import cases

pytestmark = pytest.mark.lane


def _ring(rank, size, store):
    os.environ.update(loopback_environment())
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    calls = reference.install()
    with ops.use_body("npu"):
        for case in cases.CASES:
            cases.check(case, cases.groups(1, size))
    forward, backward = calls["npu_fusion_attention"], calls["npu_fusion_attention_grad"]
    assert len(forward) == len(backward)
    assert {call.input_layout for call in forward} == {"SBH", "TND"}
    assert {call.sparse_mode for call in forward} == {0, 1, 3, 4}
    dist.barrier()


@with_torch_npu
def test_a_ring_of_fused_blocks_matches_the_formula(tmp_path):
    fork, store = multiprocessing.get_context("fork"), (tmp_path / "store").as_uri()
    ranks = [fork.Process(target=_ring, args=(rank, 2, store), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


@pytest.mark.parametrize("body", ["npu", "portable"])
@with_torch_npu
def test_a_blind_query_weighs_nothing_and_gradients_replay_the_dropout(body):
    reference.install()
    torch.manual_seed(0)
    zeros = torch.zeros(64, 1, 1, 64)
    identity, blind = torch.eye(64).view_as(zeros), (torch.arange(64) == 5)[:, None]
    with ops.use_body(body):
        probs, log_total, gradients = ops.attention_block(
            zeros, zeros, identity, scale=1.0, mask=blind, dropout_p=0.25
        )
    assert (probs == 0).float().mean().item() == pytest.approx(0.26, abs=0.03)
    assert not probs[5].any()
    torch.testing.assert_close(
        log_total.view(64, 1), torch.where(blind, BLIND, torch.tensor(64).log())
    )
    d_value = gradients(zeros, zeros, identity, probs, log_total, identity)[2]
    torch.testing.assert_close(d_value.squeeze(), probs.squeeze().T)
