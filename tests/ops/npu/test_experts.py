import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext import ops
from tests.npu_emulator import counts
from tests.npu_emulator.testing import on_npu
from tests.ops.npu.compare import assert_near, both_devices, random

pytestmark = pytest.mark.lane

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def grouped(sizes, dtype=torch.bfloat16, n=6, k=4):
    weights = [random(n, k, dtype=dtype) for _ in sizes]
    x = random(sum(sizes), k, dtype=dtype)
    return both_devices(lambda x, *w: ops.grouped_linear(x, w, sizes), x, *weights)


@on_npu
@quick
@given(
    st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_grouped_linear_is_three_grouped_products(sizes, dtype):
    assert [call.group_type for call in grouped(sizes, dtype)["npu_grouped_matmul"]] == [0, 0, 2]


@on_npu
def test_weights_are_stacked_only_past_the_list_limit():
    for experts, listed in [(128, 128), (129, 1)]:
        assert len(grouped([1] * experts)["npu_grouped_matmul"][0].weight) == listed


@pytest.mark.parametrize("neighbours", [True, False])
@on_npu
def test_weight_gradients_add_into_fp32_buffers_unrounded(neighbours):
    x = random(5, 4, dtype=torch.bfloat16)
    weights = [random(6, 4, dtype=torch.bfloat16).npu().requires_grad_() for _ in range(3)]
    whole = torch.ones(100).npu()
    views = [whole[start : start + 24].view(6, 4) for start in (72, 40, 8)]
    buffers = views if neighbours else [view.clone() for view in views]
    ops.grouped_linear(x.npu(), weights, [3, 0, 2], grad_buffers=buffers).sum().backward()
    for buffer, rows in zip(buffers, x.float().split([3, 0, 2]), strict=True):
        assert_near(buffer, 1 + rows.sum(0).expand(6, 4), 1e-6)
    assert whole[:8].eq(1).all() and whole[32:40].eq(1).all()


def round_trip(tokens, probs, routing_map, top_k):
    permuted, weights, order = ops.permute_top_k(tokens, probs, routing_map, top_k)
    assert torch.equal(permuted.cpu(), tokens.cpu()[routing_map.cpu().T.nonzero()[:, 1]])
    return ops.unpermute((permuted * weights[:, None]).to(tokens.dtype), order, len(tokens))


@on_npu
@quick
@given(st.integers(1, 9), st.integers(1, 4), st.sampled_from([torch.float32, torch.bfloat16]))
def test_top_k_routing_takes_the_fused_permutation(tokens, top_k, router_dtype):
    torch.manual_seed(tokens)
    inputs = random(tokens, 8, dtype=torch.bfloat16), random(tokens, 5, dtype=router_dtype)
    routing_map = torch.rand(tokens, 5).argsort(dim=1) < top_k
    calls = both_devices(round_trip, *inputs, routing_map=routing_map, top_k=top_k)
    assert "npu_moe_token_permute_with_routing_map" in calls


@on_npu
def test_inputs_beyond_the_limits_take_the_portable_backend():
    assert not grouped([0, 0])
    assert not grouped([3])
    assert not grouped([1] * 1025, n=2, k=2)
    assert not grouped([1, 1], torch.float32, n=65536, k=1)


@on_npu
def test_uneven_routing_of_a_known_count_needs_no_wait():
    uneven = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)

    def there_and_back(tokens, routing_map):
        with counts.counting() as counted:
            out = ops.unpermute(*ops.permute(tokens, routing_map, 3), len(tokens))
        assert counted.total("synchronisations") == counted.total("slow operators") == 0
        return out

    both_devices(there_and_back, random(3, 8, dtype=torch.bfloat16), routing_map=uneven)
