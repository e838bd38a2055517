from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext import ops
from tests.npu_wheel import with_torch_npu
from tests.ops.npu import reference
from tests.ops.npu.compare import both_bodies, random

pytestmark = pytest.mark.lane

FUSED = {"npu_fusion_attention", "npu_fusion_attention_grad"}
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
windows = st.none() | st.tuples(st.integers(-1, 6), st.integers(-1, 6))


def attend(query, key, value=None, dtype=torch.float32, **options):
    torch.manual_seed(0)
    inputs = [random(*shape, dtype=dtype) for shape in (query, key, value or key)]
    return both_bodies(partial(ops.attention, scale=0.3, **options), *inputs)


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
@with_torch_npu
def test_each_kind_of_mask_takes_its_sparse_mode(options, mode, mask_shape, dtype):
    calls = attend((6, 2, 4, 8), (6, 2, 2, 8), dtype=dtype, **options)
    assert set(calls) == FUSED
    (call,) = calls["npu_fusion_attention"]
    assert (call.sparse_mode, getattr(call.atten_mask, "shape", None)) == (mode, mask_shape)


@with_torch_npu
@quick
@given(st.integers(1, 7), st.integers(1, 7), st.booleans(), windows, st.booleans(), st.booleans())
def test_any_lengths_and_masks_stay_fused(sq, skv, causal, window, masked, narrow):
    random_mask = torch.rand(2, 1, sq, skv, generator=torch.Generator().manual_seed(sq)) < 0.6
    shapes = (sq, 2, 4, 8), (skv, 2, 2, 8), (skv, 2, 2, 4 if narrow else 8)
    calls = attend(*shapes, causal=causal, window=window, mask=random_mask if masked else None)
    assert set(calls) == FUSED


@with_torch_npu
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


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 1, 257, 2)] * 2, {}),
        ([(2, 1, 1, 776)] * 2, {}),
        ([(2, 1, 1, 4), (2, 1, 1, 4), (2, 1, 1, 8)], {}),
        ([(2, 1, 1, 4)] * 2, {"dtype": torch.float64}),
        ([(1025, 1, 2)] * 2, {"cu_seqlens_q": list(range(1026))}),
        ([(4, 1, 2), (2, 1, 2)], {"cu_seqlens_q": [0, 4], "cu_seqlens_kv": [0, 2], "causal": True}),
    ],
    ids=["heads", "head size", "wide values", "float64", "sequences", "packed query sees no key"],
)
@with_torch_npu
def test_inputs_beyond_the_limits_take_the_portable_body(shapes, options):
    assert not attend(*shapes, **options)


@with_torch_npu
def test_dropout_drops_that_share_and_backward_uses_the_same_draw():
    reference.install()
    torch.manual_seed(0)
    zeros = torch.zeros(64, 1, 1, 64)
    identity = torch.eye(64).view_as(zeros).requires_grad_()
    with ops.use_body("npu"):
        probs = ops.attention(zeros, zeros, identity, scale=1.0, dropout_p=0.25)
    assert (probs == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert probs.max().item() == pytest.approx(1 / 64 / 0.75)
    probs.backward(identity.detach())
    torch.testing.assert_close(identity.grad.squeeze(), probs.detach().squeeze().T)
