"""The plain formulas that the fused operators must match, and the comparison itself."""

import torch
from hypothesis import settings
from hypothesis import strategies as st

TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = st.sampled_from(list(TOLERANCE))
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def randn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype)


def assert_near(actual, expected, tolerance, name="tensor"):
    """Relative L2 error, measured against a floor so that an all-zero tensor can match."""
    assert actual.shape == expected.shape, name
    error = (actual.double() - expected.double()).norm()
    floor = 0.1 * expected.numel() ** 0.5
    assert error <= tolerance * max(expected.double().norm(), floor), name


def assert_same_function(op, formula, *inputs):
    """`op` gives the output and the gradients of `formula` evaluated in float64."""
    ours = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out, expected = op(*ours), formula(*exact)
    upstream = randn(*out.shape, dtype=out.dtype, seed=99)
    tolerance = TOLERANCE[inputs[0].dtype]
    assert_near(out, expected, tolerance, "output")
    grads = torch.autograd.grad(out, ours, upstream)
    exact_grads = torch.autograd.grad(expected, exact, upstream.double())
    for index, (grad, exact_grad) in enumerate(zip(grads, exact_grads, strict=True)):
        assert_near(grad, exact_grad, tolerance, f"gradient {index}")
    return out


def attention(q, k, v, *, scale, causal=False, window=None, mask=None, keep=1.0):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    left, right = window or (-1, -1)
    hidden = (causal & (ahead > 0)) | ((left >= 0) & (ahead < -left))
    hidden = hidden | ((right >= 0) & (ahead > right))
    if mask is not None:
        hidden = hidden | mask
    scores = torch.einsum("qbnd,kbnd->bnqk", q, k) * scale
    weights = scores.masked_fill(hidden, -1e30).softmax(-1) * ~hidden
    return torch.einsum("bnqk,kbnd->qbnd", weights * keep, v)


def packed_attention(q, k, v, lengths_q, lengths_kv, **options):
    sequences = zip(q.split(lengths_q), k.split(lengths_kv), v.split(lengths_kv), strict=True)
    return torch.cat([attention(*(x[:, None] for x in qkv), **options)[:, 0] for qkv in sequences])
