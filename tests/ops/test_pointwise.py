from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext import ops
from tests.ops.formulas import DTYPES, assert_same_function, quick, randn

LEADING = st.lists(st.integers(0, 5), max_size=3)


@quick
@given(leading=LEADING, width=st.integers(2, 40), dtype=DTYPES, wide_weight=st.booleans())
def test_rms_norm(leading, width, dtype, wide_weight):
    x = randn(*leading, 2 * width, dtype=dtype)[..., :width]
    weight = randn(width, dtype=torch.float32 if wide_weight else dtype, seed=1)
    out = assert_same_function(
        partial(ops.rms_norm, eps=0.01),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight,
        x,
        weight,
    )
    assert out.dtype == dtype


def test_rms_norm_does_not_overflow_in_fp16():
    x, weight = torch.full((2, 64), 3e4).half(), torch.ones(64).half()
    assert torch.equal(ops.rms_norm(x, weight, 1e-5), torch.ones_like(x))


@quick
@given(leading=LEADING, width=st.integers(1, 40), dtype=DTYPES, step=st.integers(1, 2))
def test_swiglu(leading, width, dtype, step):
    x = randn(*leading, 2 * width * step, dtype=dtype)[..., ::step]
    out = assert_same_function(
        ops.swiglu, lambda x: x[..., :width] * x[..., :width].sigmoid() * x[..., width:], x
    )
    assert out.dtype == dtype


@quick
@given(
    pairs=st.integers(1, 8),
    unrotated=st.integers(0, 3),
    table_batch=st.sampled_from([1, 3]),
    interleaved=st.booleans(),
    dtype=DTYPES,
)
def test_rope(pairs, unrotated, table_batch, interleaved, dtype):
    width = 2 * pairs
    cos, sin = randn(2, 5, table_batch, 1, width, dtype=dtype, seed=1)
    channel = torch.arange(width)
    partner = channel ^ 1 if interleaved else (channel + pairs) % width
    sign = torch.where(partner > channel, -1, 1)

    def formula(x):
        return torch.cat([x[..., :width] * cos + x[..., partner] * sign * sin, x[..., width:]], -1)

    x = randn(3, 5, 2, width + unrotated, dtype=dtype).transpose(0, 1)
    assert_same_function(lambda x: ops.rope(x, cos, sin, interleaved=interleaved), formula, x)
