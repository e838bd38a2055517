"""The kernels are only worth having if they refuse what the NPU would."""

import pytest
import torch

from tests.npu_emulator import Violation
from tests.npu_emulator.testing import on_npu

pytestmark = pytest.mark.lane

npu = torch.ops.npu


def ones(*shape):
    return torch.ones(*shape).npu()


def tensor(values):
    return torch.tensor(values).npu()


def attention(x=None, heads=2, layout="SBH", value=None, **options):
    x = ones(4, 2, 8) if x is None else x
    return npu.npu_fusion_attention(x, x, x if value is None else value, heads, layout, **options)


def grouped(x, weights, ends, group_type=0):
    options = {"group_list": tensor(ends), "split_item": 3, "group_type": group_type}
    return npu.npu_grouped_matmul([x], weights, **options)


def rotary(shape, table, mode="half"):
    return npu.npu_rotary_mul(ones(shape), ones(table), ones(table), mode)


def adam(grad):
    state = tuple(ones(2) for _ in range(3))
    return npu.npu_apply_adam_w(1, 1, 0.1, 0, 0.9, 0.9, 1e-8, grad, None, False, False, out=state)


def violations(x, half):
    return {
        "whatever the mode": lambda: attention(sparse_mode=3),
        "2048 triangular": lambda: attention(sparse_mode=3, atten_mask=ones(4, 4).triu(1).bool()),
        "bool or uint8": lambda: attention(sparse_mode=1, atten_mask=ones(4, 4)),
        "full size": lambda: attention(sparse_mode=1, atten_mask=ones(2, 1, 1, 4).bool()),
        "sees a key": lambda: attention(sparse_mode=1, atten_mask=ones(4, 4).bool()),
        "one shape": lambda: attention(value=ones(4, 2, 4)),
        "256 heads": lambda: attention(ones(1, 1, 257), 257),
        "leading 0": lambda: attention(
            layout="TND", actual_seq_qlen=[0, 4], actual_seq_kvlen=[0, 4]
        ),
        "does not model pse": lambda: attention(pse=x),
        "2 to 8 dimensions": lambda: npu.npu_rms_norm(ones(8), ones(8)),
        "gamma is fp32": lambda: npu.npu_rms_norm(x, half[0]),
        "contiguous": lambda: npu.npu_swiglu(x.transpose(0, 1)),
        "not be empty": lambda: npu.npu_swiglu(x[:0]),
        "dtype must be": lambda: npu.npu_swiglu(x.int()),
        "below 896": lambda: rotary((1, 1, 1, 896), (1, 1, 1, 896)),
        "S11D": lambda: rotary((1, 2, 1, 2), (1, 2, 1, 2), "interleave"),
        "targets lie": lambda: npu.npu_cross_entropy_loss(
            ones(1, 2), tensor([2]), reduction="none"
        ),
        "dtypes must match": lambda: adam(ones(2).half()),
        "rises to the total": lambda: grouped(half, [half.T] * 2, [3, 1]),
        "at most 128": lambda: grouped(half, [half.T] * 129, [4] * 129),
        "x is transposed": lambda: grouped(half, [half.T.contiguous()], [8], group_type=2),
        "indices are int32 or int64": lambda: npu.npu_moe_token_permute(half, ones(4, 1)),
        "each row once": lambda: npu.npu_moe_token_permute_grad(
            half, half, ones(4, 1).int(), ones(4).int()
        ),
    }


@on_npu
def test_violations_are_refused():
    for rule, violate in violations(ones(4, 2, 8), ones(4, 8).bfloat16()).items():
        with pytest.raises(Violation, match=rule):
            violate()


@on_npu
def test_the_real_schemas_check_names_and_types():
    for options in ({"pre_tokens": 1}, {"actual_seq_qlen": "4"}):
        with pytest.raises(RuntimeError, match="npu::npu_fusion_attention"):
            attention(**options)
