import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext import ops
from tests.ops.formulas import DTYPES, TOLERANCE, assert_near, assert_same_function, quick, randn

COUNTS = st.lists(st.integers(0, 6), min_size=1, max_size=5)


@quick
@given(counts=COUNTS, dtype=DTYPES)
def test_grouped_linear(counts, dtype):
    def formula(x, *weights):
        return torch.cat([rows @ w.T for rows, w in zip(x.split(counts), weights, strict=True)])

    x, weights = randn(sum(counts), 6, dtype=dtype), randn(len(counts), 4, 6, dtype=dtype, seed=1)
    out = assert_same_function(
        lambda x, *weights: ops.grouped_linear(x, weights, counts), formula, x, *weights
    )
    assert out.dtype == dtype


@quick
@given(counts=COUNTS, dtype=DTYPES, wide_buffers=st.booleans())
def test_weight_gradients_are_added_into_the_buffers(counts, dtype, wide_buffers):
    x, upstream = randn(sum(counts), 6, dtype=dtype), randn(sum(counts), 4, dtype=dtype, seed=2)
    weights = [randn(4, 6, dtype=dtype, seed=1).requires_grad_() for _ in counts]
    buffers = [torch.ones(4, 6, dtype=torch.float32 if wide_buffers else dtype) for _ in counts]
    ops.grouped_linear(x, weights, counts, grad_buffers=buffers).backward(upstream)
    for buffer, rows, grads in zip(buffers, x.split(counts), upstream.split(counts), strict=True):
        assert_near(buffer, 1 + grads.double().T @ rows.double(), TOLERANCE[dtype])
    assert all(weight.grad is not None for weight in weights)


@quick
@given(tokens=st.integers(0, 9), experts=st.integers(1, 5), counted=st.booleans(), dtype=DTYPES)
def test_permute_and_unpermute(tokens, experts, counted, dtype):
    routing_map = randn(tokens, experts, seed=tokens) > 0
    expected = [t for e in range(experts) for t in range(tokens) if routing_map[t, e]]
    x = randn(tokens, 4, dtype=dtype)
    _, order = ops.permute(x, routing_map, len(expected) if counted else None)
    assert (order.tolist(), order.dtype) == (expected, torch.int64)

    pick = torch.eye(tokens, dtype=torch.float64)[order]
    assert_same_function(lambda x: ops.permute(x, routing_map)[0], lambda x: pick @ x, x)
    rows = randn(len(order), 4, dtype=dtype)
    assert_same_function(lambda y: ops.unpermute(y, order, tokens), lambda y: pick.T @ y, rows)
