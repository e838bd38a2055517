"""The reference kernels are only worth having if they refuse what the NPU would."""

import pytest
import torch
from torch import ones, tensor

from tests.npu_wheel import with_torch_npu
from tests.ops.npu import reference

pytestmark = pytest.mark.lane

npu = torch.ops.npu
X, HALF = ones(4, 2, 8), ones(4, 8, dtype=torch.bfloat16)


def attention(x=X, heads=2, layout="SBH", value=None, **options):
    return npu.npu_fusion_attention(x, x, x if value is None else value, heads, layout, **options)


def grouped(x, weights, ends, group_type=0):
    options = {"group_list": tensor(ends), "split_item": 3, "group_type": group_type}
    return npu.npu_grouped_matmul([x], weights, **options)


def rotary(shape, table, mode="half"):
    return npu.npu_rotary_mul(ones(shape), ones(table), ones(table), mode)


def adam(grad):
    state = tuple(ones(2) for _ in range(3))
    return npu.npu_apply_adam_w(1, 1, 0.1, 0, 0.9, 0.9, 1e-8, grad, None, False, False, out=state)


VIOLATIONS = {
    "whatever the mode": lambda: attention(sparse_mode=3),
    "2048 triangular": lambda: attention(sparse_mode=3, atten_mask=ones(4, 4).triu(1).bool()),
    "bool or uint8": lambda: attention(sparse_mode=1, atten_mask=ones(4, 4)),
    "full size": lambda: attention(sparse_mode=1, atten_mask=ones(2, 1, 1, 4).bool()),
    "sees a key": lambda: attention(sparse_mode=1, atten_mask=ones(4, 4).bool()),
    "one shape": lambda: attention(value=ones(4, 2, 4)),
    "256 heads": lambda: attention(ones(1, 1, 257), 257),
    "leading 0": lambda: attention(layout="TND", actual_seq_qlen=[0, 4], actual_seq_kvlen=[0, 4]),
    "does not model pse": lambda: attention(pse=X),
    "2 to 8 dimensions": lambda: npu.npu_rms_norm(ones(8), ones(8)),
    "gamma is fp32": lambda: npu.npu_rms_norm(X, HALF[0]),
    "contiguous": lambda: npu.npu_swiglu(X.transpose(0, 1)),
    "not be empty": lambda: npu.npu_swiglu(X[:0]),
    "dtype must be": lambda: npu.npu_swiglu(X.double()),
    "below 896": lambda: rotary((1, 1, 1, 896), (1, 1, 1, 896)),
    "S11D": lambda: rotary((1, 2, 1, 2), (1, 2, 1, 2), "interleave"),
    "targets lie": lambda: npu.npu_cross_entropy_loss(ones(1, 2), tensor([2]), reduction="none"),
    "dtypes must match": lambda: adam(ones(2).half()),
    "rises to the total": lambda: grouped(HALF, [HALF.T] * 2, [3, 1]),
    "at most 128": lambda: grouped(HALF, [HALF.T] * 129, [4] * 129),
    "x is transposed": lambda: grouped(HALF, [HALF.T.contiguous()], [8], group_type=2),
    "indices are int64": lambda: npu.npu_moe_token_permute(HALF, ones(4, 1)),
    "each row once": lambda: npu.npu_moe_token_unpermute(HALF, ones(4).int()),
}


@with_torch_npu
def test_violations_are_refused():
    reference.install()
    for rule, violate in VIOLATIONS.items():
        with pytest.raises(reference.Violation, match=rule):
            violate()


@with_torch_npu
def test_the_real_schemas_check_names_and_types():
    reference.install()
    for options in ({"pre_tokens": 1}, {"actual_seq_qlen": "4"}):
        with pytest.raises(RuntimeError, match="npu::npu_fusion_attention"):
            attention(**options)
