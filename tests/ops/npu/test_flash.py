from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext import ops
from tests.npu_emulator import kernels
from tests.npu_emulator.testing import on_npu
from tests.ops.npu.compare import both_devices, random

pytestmark = pytest.mark.lane

FUSED = {"npu_fusion_attention", "npu_fusion_attention_grad"}
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
windows = st.none() | st.tuples(st.integers(-1, 6), st.integers(-1, 6))


def attend(query, key, value=None, dtype=torch.float32, **options):
    torch.manual_seed(0)
    inputs = [random(*shape, dtype=dtype) for shape in (query, key, value or key)]
    return both_devices(ops.attention, *inputs, scale=0.3, **options)


PADDING = torch.tensor([[False] * 6, [False] * 4 + [True] * 2])[:, None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("options", "mode", "mask_shape"),
    [
        ({}, 0, None),
        ({"causal": True}, 3, (2048, 2048)),
        ({"causal": True, "window": (100, 0)}, 3, (2048, 2048)),
        ({"causal": True, "window": (2, 0)}, 4, (2048, 2048)),
        ({"window": (-1, 1)}, 4, (2048, 2048)),
        ({"causal": True, "mask": PADDING}, 1, (2, 1, 6, 6)),
    ],
)
@on_npu
def test_each_kind_of_mask_takes_its_sparse_mode(options, mode, mask_shape, dtype):
    calls = attend((6, 2, 4, 8), (6, 2, 2, 8), dtype=dtype, **options)
    assert set(calls) == FUSED
    (call,) = calls["npu_fusion_attention"]
    assert (call.sparse_mode, getattr(call.atten_mask, "shape", None)) == (mode, mask_shape)


@on_npu
@quick
@given(st.integers(1, 7), st.integers(1, 7), st.booleans(), windows, st.booleans(), st.booleans())
def test_any_lengths_and_masks_stay_fused(sq, skv, causal, window, masked, narrow):
    torch.manual_seed(sq)
    random_mask = torch.rand(2, 1, sq, skv) < 0.6
    shapes = (sq, 2, 4, 8), (skv, 2, 2, 8), (skv, 2, 2, 4 if narrow else 8)
    calls = attend(*shapes, causal=causal, window=window, mask=random_mask if masked else None)
    assert set(calls) == FUSED


@on_npu
@quick
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any),
    st.integers(0, 2),
    st.booleans(),
    windows,
)
def test_packed_sequences_use_the_tnd_layout(lengths, extra_keys, causal, window):
    q = [0, *accumulate(lengths)]
    kv = [0, *accumulate(n and n + extra_keys for n in lengths)]
    calls = attend(
        (q[-1], 4, 8),
        (kv[-1], 2, 8),
        causal=causal,
        window=window,
        cu_seqlens_q=q,
        cu_seqlens_kv=kv,
    )
    assert [call.input_layout for name in FUSED for call in calls[name]] == ["TND"] * 2


@on_npu
def test_more_sequences_than_one_call_takes_are_split_between_calls():
    calls = attend((1025, 1, 2), (1025, 1, 2), cu_seqlens_q=list(range(1026)))
    assert [len(call.actual_seq_qlen) for call in calls["npu_fusion_attention"]] == [513, 512]


@on_npu
def test_all_layers_share_the_full_mask_that_the_operator_keeps():
    x, padding = random(6, 2, 2, 8).npu(), PADDING.npu()
    with kernels.recorded() as calls:
        outs = [ops.attention(x.requires_grad_(), x, x, scale=1.0, mask=padding) for _ in range(3)]
    assert len({call.atten_mask.data_ptr() for call in calls["npu_fusion_attention"]}) < len(outs)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 1, 257, 2)] * 2, {}),
        ([(2, 1, 1, 776)] * 2, {}),
        ([(2, 1, 1, 4), (2, 1, 1, 4), (2, 1, 1, 8)], {}),
        ([(4, 1, 2), (2, 1, 2)], {"cu_seqlens_q": [0, 4], "cu_seqlens_kv": [0, 2], "causal": True}),
    ],
    ids=["heads", "head size", "wide values", "packed query sees no key"],
)
@on_npu
def test_inputs_beyond_the_limits_take_the_portable_backend(shapes, options):
    assert not attend(*shapes, **options)


@on_npu
def test_dropout_drops_that_share_and_backward_uses_the_same_draw():
    torch.manual_seed(0)
    zeros = torch.zeros(64, 1, 1, 64).npu()
    identity = torch.eye(64).view_as(zeros).npu().requires_grad_()
    probs = ops.attention(zeros, zeros, identity, scale=1.0, dropout_p=0.25)
    assert (probs == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert probs.max().item() == pytest.approx(1 / 64 / 0.75)
    probs.backward(identity.detach())
    torch.testing.assert_close(identity.grad.cpu().squeeze(), probs.detach().cpu().squeeze().T)
