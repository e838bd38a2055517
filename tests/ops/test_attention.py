from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext import ops
from mindspeed_ext.ops.masks import Band
from mindspeed_ext.ops.portable import blocks, flash
from tests.ops import formulas
from tests.ops.formulas import DTYPES, assert_same_function, quick, randn

LENGTHS = st.sampled_from([1, 2, 7, 33, 64, 65, 150])
BOUNDS = st.sampled_from([-1, 0, 1, 5, 70])
WINDOWS = st.none() | st.tuples(BOUNDS, BOUNDS)
both_forms = pytest.mark.parametrize("form", ["blockwise", "kernel"])


@contextmanager
def small_blocks(form):
    """Make short sequences span several blocks. "kernel" is the form that CUDA tensors take."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BLOCK_ELEMENTS", 4096)
        patch.setattr(flash, "_MASKED_ROWS", 48)
        if form == "kernel":
            patch.setattr(
                flash, "BlockwiseAttention", SimpleNamespace(apply=flash.kernel_attention)
            )
        yield


def make_mask(kind, batch, sq, skv):
    keys = torch.arange(skv)
    return {
        None: None,
        "random": randn(batch, 1, sq, skv) > 0,
        "shared": randn(sq, skv) > 1,
        "padding": keys < torch.arange(batch).view(-1, 1, 1, 1) * 40,
        "queries": randn(batch, 1, sq, 1) > 0,
        "documents": torch.arange(sq)[:, None] // 50 != keys // 50,
    }[kind]


@both_forms
@quick
@given(
    sq=LENGTHS,
    skv=st.none() | LENGTHS,
    batch=st.integers(1, 3),
    groups=st.integers(1, 3),
    share=st.sampled_from([1, 2, 5]),
    value_size=st.sampled_from([8, 5]),
    causal=st.booleans(),
    window=WINDOWS,
    mask=st.sampled_from([None, None, "random", "shared", "padding", "queries", "documents"]),
    dtype=DTYPES,
)
def test_matches_the_formula(
    form, sq, skv, batch, groups, share, value_size, causal, window, mask, dtype
):
    skv = skv or sq
    q = randn(sq, batch, groups * share, 8, dtype=dtype, seed=1)
    k, v = randn(skv, batch, groups, 8 + value_size, dtype=dtype).split([8, value_size], dim=-1)
    options = dict(scale=0.3, causal=causal, window=window, mask=make_mask(mask, batch, sq, skv))
    with small_blocks(form):
        out = assert_same_function(
            partial(ops.attention, **options), partial(formulas.attention, **options), q, k, v
        )
    assert out.dtype == dtype


@both_forms
@quick
@given(
    lengths=st.lists(st.tuples(LENGTHS | st.just(0), LENGTHS | st.just(0)), min_size=1, max_size=4),
    cross=st.booleans(),
    causal=st.booleans(),
    window=WINDOWS,
    dtype=DTYPES,
)
def test_packed_sequences_do_not_see_each_other(form, lengths, cross, causal, window, dtype):
    lengths_q = [pair[0] for pair in lengths]
    lengths_kv = [pair[1] for pair in lengths] if cross else lengths_q
    q = randn(sum(lengths_q), 4, 8, dtype=dtype, seed=1)
    k, v = randn(2, sum(lengths_kv), 2, 8, dtype=dtype)
    options = dict(scale=0.3, causal=causal, window=window)
    op = partial(
        ops.attention,
        cu_seqlens_q=torch.tensor([0, *accumulate(lengths_q)], dtype=torch.int32),
        cu_seqlens_kv=[0, *accumulate(lengths_kv)] if cross else None,
        **options,
    )
    formula = partial(
        formulas.packed_attention, lengths_q=lengths_q, lengths_kv=lengths_kv, **options
    )
    with small_blocks(form):
        assert_same_function(op, formula, q, k, v)


@pytest.mark.lane
def test_long_sequence_with_large_scores():
    q, k, v = randn(3, 1100, 1, 1, 8)
    options = dict(scale=4.0, causal=True)
    assert_same_function(
        partial(ops.attention, **options), partial(formulas.attention, **options), q, k, v
    )


def dropped(q, k, v, seed=0):
    torch.manual_seed(seed)
    return ops.attention(q, k, v, scale=0.3, causal=True, dropout_p=0.25)


@pytest.mark.lane
def test_dropout_uses_one_mask_forward_and_backward():
    size = 150
    q, (k, v) = randn(size, 2, 4, 8, seed=1), randn(2, size, 2, 2, 8)
    # With the identity for values, the output is the matrix of weights after dropout.
    identity = torch.eye(size)[:, None, None].expand(-1, 2, 2, -1)
    with small_blocks("blockwise"):
        kept = dropped(q, k, identity).permute(1, 2, 0, 3) > 0
        formula = partial(formulas.attention, scale=0.3, causal=True, keep=kept / 0.75)
        assert_same_function(dropped, formula, q, k, v)
    assert kept.sum() / (8 * size * (size + 1) / 2) == pytest.approx(0.75, abs=0.01)
    assert len(kept.flatten(0, 1).unique(dim=0)) == 8


def test_dropout_follows_the_default_generator():
    q, k, v = randn(3, 20, 1, 2, 8)
    assert torch.equal(dropped(q, k, v), dropped(q, k, v))
    following = ops.attention(q, k, v, scale=0.3, causal=True, dropout_p=0.25)
    assert not torch.equal(following, dropped(q, k, v))
    state = torch.get_rng_state()
    ops.attention(q, k, v, scale=0.3)
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_does_not_lower_the_precision():
    q, k, v = randn(3, 20, 1, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        inside = ops.attention(q, k, v, scale=0.3)
    assert torch.equal(inside, ops.attention(q, k, v, scale=0.3))


@pytest.mark.parametrize(
    ("window", "documents", "most"),
    [((-1, 0), False, 0.55), ((127, 0), False, 0.07), ((-1, -1), True, 0.13)],
)
def test_hidden_keys_are_skipped(window, documents, most):
    size = 4096
    document = torch.arange(size) // 512
    mask = (document[:, None] != document)[None, None] if documents else None
    segment = blocks.Segment(0, 0, Band.of(size, size, window))
    visited = sum(
        (block.rows.stop - block.rows.start) * (block.keys.stop - block.keys.start)
        for block in blocks.cut([segment], mask, 1, 1, 1, torch.device("cpu"))
    )
    assert 0 < visited <= most * size * size


@pytest.mark.parametrize("autocast", [False, True])
def test_many_keys_take_torchs_kernel_in_full_precision(autocast):
    def op(*qkv):
        with torch.autocast("cpu", enabled=autocast):
            return ops.attention(*qkv, scale=0.3)

    inputs = randn(5, 2, 4, 8), randn(2048, 2, 2, 8, seed=1), randn(2048, 2, 2, 8, seed=2)
    with torch.profiler.profile() as profile:
        assert_same_function(op, partial(formulas.attention, scale=0.3), *inputs)
    assert sum("flash_attention_for_cpu" in event.name for event in profile.events()) == 2
