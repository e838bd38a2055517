from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mindspeed_ext import ops
from mindspeed_ext.ops.masks import BLIND
from tests.ops import formulas
from tests.ops.cuda.kernels import DEVICE, ON_GPU, counted, placed
from tests.ops.formulas import TOLERANCE, assert_near, assert_same_function, quick, randn

pytestmark = pytest.mark.lane
FLASH, CUDNN = "_flash_attention_forward", "_scaled_dot_product_cudnn_attention"
LENGTHS = st.sampled_from([0, 1, 2, 7, 65, 150])
BOUNDS = st.sampled_from([-1, -1, 0, 1, 5, 70])
PROBLEMS = dict(
    lengths=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=4),
    window=st.tuples(BOUNDS, BOUNDS),
    sizes=st.sampled_from([(16, 16), (12, 12), (24, 16)]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)


def inputs(sq, skv, batch=1, sizes=(16, 16), dtype=torch.bfloat16):
    k, v = randn(skv, batch, 2, sum(sizes), dtype=dtype).split(sizes, dim=-1)
    return randn(sq, batch, 4, sizes[0], dtype=dtype, seed=1), k, v


def cumulative(lengths):
    bounds = ([0, *accumulate(column)] for column in zip(*lengths, strict=True))
    return dict(zip(("cu_seqlens_q", "cu_seqlens_kv"), bounds, strict=True))


def by_formula(lengths, q, k, v, **options):
    lengths_q, lengths_kv = zip(*lengths, strict=True)
    parts = zip(q.split(lengths_q), k.split(lengths_kv), v.split(lengths_kv), strict=True)
    return torch.cat([formulas.attention(*part, **options) for part in parts])


def problem(lengths, **options):
    """One sequence comes in a batch of two, and several come packed."""
    totals = map(sum, zip(*lengths, strict=True))
    packed = len(lengths) > 1
    return inputs(*totals, 2 - packed, **options), cumulative(lengths) if packed else {}


def check_attention(lengths, window, mask=None, **options):
    qkv, bounds = problem(lengths, **options)
    op = placed(partial(ops.attention, scale=0.3, window=window, **bounds))
    assert_same_function(
        lambda *qkv: op(*(x[:, 0] for x in qkv))[:, None] if bounds else op(*qkv, mask=mask),
        partial(by_formula, lengths, scale=0.3, window=window, mask=mask),
        *qkv,
    )


def check_block(lengths, window, **options):
    """The block beside one more key, of score 1 and value 0, as if that were another block's."""
    qkv, bounds = problem(lengths, **options)
    tolerance, there = TOLERANCE[qkv[0].dtype], [x.to(DEVICE) for x in qkv]
    out, lse, gradients = ops.attention_block(*there, scale=0.3, window=window, **bounds)
    assert (lse >= BLIND * 1.01).all()
    merged_lse = torch.logaddexp(lse, torch.ones_like(lse))
    merged = (out * (lse - merged_lse).exp()).to(qkv[0].dtype)
    upstream = randn(*out.shape, dtype=merged.dtype, seed=3)
    grads = gradients(*there, merged, merged_lse, upstream.to(DEVICE))

    exact, parts = [x.double().requires_grad_() for x in qkv], []
    lengths_q, lengths_kv = zip(*lengths, strict=True)
    sequences = exact[0].split(lengths_q), *(x.split(lengths_kv) for x in exact[1:])
    for q, k, v in zip(*sequences, strict=True):
        k, v = (x.repeat_interleave(2, dim=2) for x in (k, v))
        ahead = torch.arange(-len(k), 0) - torch.arange(-len(q), 0)[:, None]
        seen = ((window[0] < 0) | (ahead >= -window[0])) & ((window[1] < 0) | (ahead <= window[1]))
        weights = (0.3 * torch.einsum("qbnd,kbnd->bnqk", q, k)).exp() * seen
        weights = weights / (weights.sum(-1, keepdim=True) + torch.e)
        parts.append(torch.einsum("bnqk,kbnd->qbnd", weights, v))
    expected = torch.cat(parts)
    expected = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for name, got, want in zip("oqkv", (merged, *grads), expected, strict=True):
        assert_near(got.cpu(), want, tolerance, name)


@pytest.mark.parametrize("check", [check_attention, check_block])
@quick
@given(**PROBLEMS)
@example(lengths=[(150, 7)], window=(1, -1), sizes=(16, 16), dtype=torch.bfloat16)
@example(lengths=[(1, 7), (0, 2), (1, 65)], window=(-1, -1), sizes=(16, 16), dtype=torch.bfloat16)
@example(lengths=[(7, 0), (0, 7), (65, 2)], window=(-1, 0), sizes=(16, 16), dtype=torch.bfloat16)
def test_matches_the_formula(check, lengths, window, sizes, dtype):
    with counted():
        check(lengths, window, sizes=sizes, dtype=dtype)


@pytest.mark.parametrize("check", [check_attention, check_block])
@pytest.mark.parametrize("lengths", [[(150, 150)], [(7, 7), (65, 65), (30, 30)] * 3])
def test_a_window_and_any_number_of_sequences_take_one_call_each_way(check, lengths):
    with counted() as calls:
        check(lengths, (20, 0))
    assert calls[FLASH] == calls["_flash_attention_backward"] == 1


@pytest.mark.parametrize("check", [check_attention, check_block])
@pytest.mark.parametrize(
    ("capability", "options"),
    [
        ((7, 5), {"dtype": torch.float16}),
        ((8, 6), {"sizes": (200, 200)}),
        ((9, 0), {"sizes": (264, 16)}),
        ((9, 0), {"dtype": torch.float32}),
    ],
)
def test_what_the_kernel_cannot_take_goes_to_the_portable_backend(check, capability, options):
    with counted(capability) as calls:
        check([(7, 7), (20, 20)], (-1, 0), **options)
    assert not calls[FLASH]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_combines_with_a_window(dtype):
    with counted():
        check_attention([(65, 65)], (20, 0), mask=randn(2, 1, 65, 65) > 0, dtype=dtype)


@pytest.mark.parametrize(
    ("lengths", "window", "fits"),
    [((512, 512), (-1, 0), True), ((1024, 512), (-1, -1), True), ((512, 1024), (-1, 0), False)],
)
def test_a_plain_block_goes_to_cudnn_where_torch_would_send_it(lengths, window, fits):
    with counted() as calls:
        check_block([lengths], window, sizes=(64, 64))
    q, k, v = (x.to(DEVICE).permute(1, 2, 0, 3) for x in inputs(512, 512, sizes=(64, 64)))
    prefers = not ON_GPU or torch._fused_sdp_choice(q, k, v, enable_gqa=True) == 3
    assert (calls[CUDNN], calls[FLASH]) == ((1, 0) if fits and prefers else (0, 1))


@pytest.mark.skipif(not ON_GPU, reason="only the real kernels draw their masks")
@pytest.mark.parametrize(("size", "bounds"), [(128, None), (128, [0, 50, 128]), (512, None)])
def test_a_blocks_gradients_replay_its_dropout(size, bounds):
    """With equal scores and values of one-hot rows, the output is the mask, folded."""
    zeros = torch.zeros(size, 1, 1, 128, device=DEVICE, dtype=torch.float16)
    one_hot = torch.eye(128).repeat(size // 128, 1).view_as(zeros).to(zeros)
    probs, lse, gradients = ops.attention_block(
        zeros, zeros, one_hot, scale=1.0, cu_seqlens_q=bounds, dropout_p=0.25
    )
    assert 0.01 < probs.sum(3).float().std() < 0.2
    d_value = gradients(zeros, zeros, one_hot, probs, lse, one_hot)[2]
    folded = [x.float().view(-1, 128, 128).sum(0).cpu() for x in (d_value, probs)]
    torch.testing.assert_close(folded[0], folded[1].T, atol=2e-4, rtol=5e-3)
