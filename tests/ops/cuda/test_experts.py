import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext import ops
from mindspeed_ext.ops.cuda import limits, products
from tests.ops.cuda.kernels import DEVICE, ON_GPU, counted, placed
from tests.ops.formulas import DTYPES, TOLERANCE, assert_near, assert_same_function, quick, randn

pytestmark = pytest.mark.lane
COUNTS = st.lists(st.sampled_from([0, 1, 3, 8, 150]), min_size=1, max_size=5)
WIDTHS = st.sampled_from([16, 16, 72, 6])
HAS_GROUPED_MM = torch.__version__ >= "2.9" and (
    not ON_GPU or limits.capability(torch.device(DEVICE))[0] in (9, 10)
)


def check_grouped(counts, width=16, dtype=torch.bfloat16):
    def formula(x, *weights):
        return torch.cat([rows @ w.T for rows, w in zip(x.split(counts), weights, strict=True)])

    op = placed(lambda x, *weights: ops.grouped_linear(x, weights, counts))
    weights = randn(len(counts), 24, width, dtype=dtype, seed=1)
    assert_same_function(op, formula, randn(sum(counts), width, dtype=dtype), *weights)


@quick
@given(counts=COUNTS, width=WIDTHS, dtype=DTYPES | st.just(torch.bfloat16))
def test_grouped_linear(counts, width, dtype):
    with counted():
        check_grouped(counts, width, dtype)


@pytest.mark.parametrize(
    ("capability", "large", "grouped"),
    [(None, 1 << 32, HAS_GROUPED_MM), ((8, 0), 1 << 32, False), (None, 100, False)],
)
def test_many_small_experts_take_one_product_where_the_gpu_has_it(
    capability, large, grouped, monkeypatch
):
    monkeypatch.setattr(products, "_LARGE_PRODUCT", large)
    with counted(capability) as calls:
        check_grouped([3, 0, 9, 1] * 8)
    assert calls["_grouped_mm"] == 3 * grouped


@quick
@given(counts=COUNTS, width=WIDTHS, dtype=DTYPES | st.just(torch.bfloat16), wide=st.booleans())
def test_weight_gradients_are_added_into_the_buffers(counts, width, dtype, wide):
    x, upstream = (randn(sum(counts), n, dtype=dtype, seed=n) for n in (width, 24))
    weights = [randn(24, width, dtype=dtype).to(DEVICE).requires_grad_() for _ in counts]
    # As in Megatron's buffer: in reverse order, with other gradients between them.
    whole = torch.ones(len(counts), 30, width, dtype=torch.float32 if wide else dtype).to(DEVICE)
    buffers = whole[:, :24].unbind()[::-1]
    with counted():
        out = ops.grouped_linear(x.to(DEVICE), weights, counts, grad_buffers=buffers)
        out.backward(upstream.to(DEVICE))
    for buffer, rows, grads in zip(buffers, x.split(counts), upstream.split(counts), strict=True):
        assert_near(buffer.cpu(), 1 + grads.double().T @ rows.double(), TOLERANCE[dtype])
    assert (whole[:, 24:] == 1).all()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its addmm has no fp32 addend")
def test_a_weight_gradient_is_not_rounded_on_its_way_into_fp32():
    grad, x = (randn(150, n, dtype=torch.bfloat16, seed=n) for n in (24, 16))
    total = torch.ones(24, 16, device=DEVICE)
    with counted():
        ops.add_weight_gradient(total, grad.to(DEVICE), x.to(DEVICE))
    assert_near(total.cpu(), 1 + grad.double().T @ x.double(), 1e-5)


@quick
@given(tokens=st.sampled_from([0, 1, 9, 150]), top_k=st.integers(1, 5), dtype=DTYPES)
def test_tokens_go_to_their_experts_and_back(tokens, top_k, dtype):
    chosen = randn(tokens, 5, seed=top_k).argsort(1) < top_k
    experts, sources = chosen.T.nonzero().T
    gains = 1 + torch.arange(len(sources))[:, None] % 3

    def op(x, probs):
        rows, picked, order = ops.permute_top_k(x, probs, chosen.to(DEVICE), top_k)
        return ops.unpermute(rows * picked[:, None] * gains.to(rows), order, tokens)

    def formula(x, probs):
        rows = x[sources] * probs[sources, experts, None] * gains
        return torch.zeros_like(x).index_add(0, sources, rows)

    with counted():
        inputs = randn(tokens, 24, dtype=dtype), randn(tokens, 5, dtype=dtype, seed=1).abs()
        assert_same_function(placed(op), formula, *inputs)
