import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext import ops
from mindspeed_ext.ops.portable import loss
from tests.ops.formulas import DTYPES, assert_same_function, quick, randn


@quick
@given(
    leading=st.lists(st.integers(1, 5), max_size=2),
    vocab=st.integers(2, 40),
    offset=st.sampled_from([0.0, 500.0]),
    smoothing=st.sampled_from([0.0, 0.2]),
    dtype=DTYPES,
)
def test_matches_torch(leading, vocab, offset, smoothing, dtype):
    logits = (3 * randn(*leading, vocab) + offset).to(dtype)
    target, before = randn(*leading, vocab, seed=1).argmax(-1), logits.clone()
    spread = smoothing * vocab / (vocab - 1)

    def formula(logits):
        rows, targets = logits.view(-1, vocab), target.view(-1)
        return F.cross_entropy(rows, targets, reduction="none", label_smoothing=spread).view(
            leading
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "_CPU_CHUNK_ELEMENTS", 64)
        out = assert_same_function(
            lambda x: ops.cross_entropy(x, target, label_smoothing=smoothing), formula, logits
        )
    assert out.dtype == torch.float32
    assert torch.equal(logits, before)


def test_logits_of_minus_infinity_are_ignored():
    logits = torch.tensor([[0.0, -torch.inf, 0.0]], requires_grad=True)
    ops.cross_entropy(logits, torch.tensor([2])).sum().backward()
    assert logits.grad.tolist() == [[0.5, 0.0, -0.5]]
