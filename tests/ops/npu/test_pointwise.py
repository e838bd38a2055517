from functools import partial

import pytest
import torch

from mindspeed_ext import ops
from tests.npu_wheel import with_torch_npu
from tests.ops.npu import reference
from tests.ops.npu.compare import assert_near, both_bodies, random

pytestmark = pytest.mark.lane

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
norm = partial(ops.rms_norm, eps=0.1)


def with_backward(name):
    return {name, f"{name}_backward"}


def rope(shape, table, dtype=torch.float32, **options):
    angles = random(*table)
    tables = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    return both_bodies(partial(ops.rope, **tables, **options), random(*shape, dtype=dtype))


@each_dtype
@with_torch_npu
def test_rms_norm(dtype):
    for weight in (random(16, dtype=dtype), random(16)):
        calls = both_bodies(norm, random(3, 2, 16, dtype=dtype), weight)
        assert set(calls) == with_backward("npu_rms_norm")


@each_dtype
@with_torch_npu
def test_swiglu_takes_a_strided_input(dtype):
    calls = both_bodies(lambda x: ops.swiglu(x.transpose(0, 1)), random(3, 2, 16, dtype=dtype))
    assert set(calls) == with_backward("npu_swiglu")


@each_dtype
@with_torch_npu
def test_rope(dtype):
    for batch, width, interleaved in [(1, 8, False), (2, 8, False), (1, 4, False), (1, 4, True)]:
        calls = rope((5, 2, 3, 8), (5, batch, 1, width), dtype, interleaved=interleaved)
        assert set(calls) == with_backward("npu_rotary_mul")


@each_dtype
@with_torch_npu
def test_cross_entropy(dtype):
    loss = partial(ops.cross_entropy, target=torch.randint(11, (5, 2)))
    calls = both_bodies(loss, random(5, 2, 11, dtype=dtype))
    assert set(calls) == with_backward("npu_cross_entropy_loss")


@with_torch_npu
def test_inputs_beyond_the_limits_take_the_portable_body():
    assert not both_bodies(norm, random(8), random(8))
    assert not both_bodies(norm, random(0, 8), random(8))
    assert not both_bodies(norm, random(2, 8, dtype=torch.float16), random(8).bfloat16())
    assert not both_bodies(ops.swiglu, random(0, 8))
    assert not both_bodies(ops.swiglu, random(2, 8, dtype=torch.float64))
    assert not rope((2, 1, 1, 896), (2, 1, 1, 896))
    assert not rope((2, 1000, 1, 2), (2, 1, 1, 2))
    assert not rope((2, 40, 25, 2), (2, 1, 1, 2), interleaved=True)
    assert not rope((2, 2, 1, 2), (2, 2, 1, 2), interleaved=True)
    for target, smoothing in [([1, -100], 0.0), ([1, 4], 0.0), ([1, 2], 0.1), ([0] * 200_001, 0.0)]:
        loss = partial(ops.cross_entropy, target=torch.tensor(target), label_smoothing=smoothing)
        assert not both_bodies(loss, random(len(target), 4))


@with_torch_npu
def test_adamw_follows_torch_for_several_steps():
    calls = reference.install()
    params = [random(4, 3), random(5), random(), random(0)]
    twins = [param.clone() for param in params]
    state = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    steps = [torch.zeros(()) for _ in params]
    hyper = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2}
    optimizer = torch.optim.AdamW(twins, betas=(0.8, 0.9), foreach=False, **hyper)
    for _ in range(3):
        for twin in twins:
            twin.grad = torch.randn_like(twin)
        with ops.use_body("npu"):
            ops.adamw(params, [t.grad for t in twins], *state, steps, beta1=0.8, beta2=0.9, **hyper)
        optimizer.step()
    for param, twin in zip(params, twins, strict=True):
        assert_near(param, twin, 1e-6)
    assert [step.item() for step in steps] == [3] * 4
    assert len(calls["npu_apply_adam_w.out"]) == 2 * 3
