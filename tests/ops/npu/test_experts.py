import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext import ops
from tests.npu_wheel import with_torch_npu
from tests.ops.npu import reference
from tests.ops.npu.compare import assert_near, both_bodies, random

pytestmark = pytest.mark.lane

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def grouped(counts, dtype=torch.bfloat16, n=6, k=4):
    weights = [random(n, k, dtype=dtype) for _ in counts]
    x = random(sum(counts), k, dtype=dtype)
    return both_bodies(lambda x, *w: ops.grouped_linear(x, w, counts), x, *weights)


@with_torch_npu
@quick
@given(
    st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_grouped_linear_is_three_grouped_products(counts, dtype):
    assert [call.group_type for call in grouped(counts, dtype)["npu_grouped_matmul"]] == [0, 0, 2]


@with_torch_npu
def test_weights_are_stacked_only_past_the_list_limit():
    for experts, listed in [(128, 128), (129, 1)]:
        assert len(grouped([1] * experts)["npu_grouped_matmul"][0].weight) == listed


@with_torch_npu
def test_weight_gradients_add_into_fp32_buffers():
    calls = reference.install()
    x = random(5, 4, dtype=torch.bfloat16)
    weights = [random(6, 4, dtype=torch.bfloat16).requires_grad_() for _ in range(2)]
    buffers = [torch.ones(6, 4), torch.ones(6, 4)]
    with ops.use_body("npu"):
        ops.grouped_linear(x, weights, [5, 0], grad_buffers=buffers).sum().backward()
    assert_near(buffers[0], 1 + x.float().sum(0).expand(6, 4), 1e-2)
    assert buffers[1].eq(1).all()
    assert len(calls["npu_grouped_matmul"]) == 2


def round_trip(routing_map, num_out_tokens=None, dtype=torch.bfloat16):
    def fn(tokens):
        permuted, order = ops.permute(tokens, routing_map, num_out_tokens)
        assert order.tolist() == routing_map.T.nonzero()[:num_out_tokens, 1].tolist()
        assert torch.equal(permuted, tokens[order])
        by_row = torch.arange(1, len(order) + 1, dtype=dtype)[:, None]
        return ops.unpermute(permuted * by_row, order, len(tokens))

    return both_bodies(fn, random(len(routing_map), 8, dtype=dtype))


@with_torch_npu
@quick
@given(st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_top_k_routing_takes_the_fused_permutation(tokens, top_k, counted):
    torch.manual_seed(tokens)
    routing_map = torch.rand(tokens, 5).argsort(dim=1) < top_k
    assert (
        set(round_trip(routing_map, tokens * top_k if counted else None))
        == reference.experts.PERMUTATION
    )


@with_torch_npu
def test_inputs_beyond_the_limits_take_the_portable_body():
    assert not grouped([0, 0])
    assert not grouped([3])
    assert not grouped([1] * 1025, n=2, k=2)
    assert not grouped([1, 1], torch.float32, n=65536, k=1)
    even = torch.eye(3, dtype=torch.bool)
    uneven = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)
    assert not round_trip(uneven, 3)
    assert not round_trip(even, 2)
    assert not round_trip(even[:0])
    assert not round_trip(even, dtype=torch.float32)
    assert not both_bodies(
        lambda x: ops.unpermute(x, torch.tensor([1, 1]), 2), random(2, 8).bfloat16()
    )
