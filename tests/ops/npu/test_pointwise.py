from functools import partial

import pytest
import torch

from mindspeed_ext import ops
from tests.npu_emulator import counts
from tests.npu_emulator.testing import on_npu
from tests.ops.npu.compare import assert_near, both_devices, random

pytestmark = pytest.mark.lane

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
norm = partial(ops.rms_norm, eps=0.1)


def with_backward(name):
    return {name, f"{name}_backward"}


def rope(shape, table, dtype=torch.float32, **options):
    angles = random(*table)
    tables = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    return both_devices(ops.rope, random(*shape, dtype=dtype), **tables, **options)


@each_dtype
@on_npu
def test_rms_norm(dtype):
    for weight in (random(16, dtype=dtype), random(16)):
        calls = both_devices(norm, random(3, 2, 16, dtype=dtype), weight)
        assert set(calls) == with_backward("npu_rms_norm")


@each_dtype
@on_npu
def test_swiglu_takes_a_strided_input(dtype):
    calls = both_devices(lambda x: ops.swiglu(x.transpose(0, 1)), random(3, 2, 16, dtype=dtype))
    assert set(calls) == with_backward("npu_swiglu")


@each_dtype
@on_npu
def test_rope(dtype):
    for batch, width, interleaved in [(1, 8, False), (2, 8, False), (1, 4, False), (1, 4, True)]:
        calls = rope((5, 2, 3, 8), (5, batch, 1, width), dtype, interleaved=interleaved)
        assert set(calls) == with_backward("npu_rotary_mul")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_npu
def test_cross_entropy_takes_targets_outside_the_vocabulary_too(dtype):
    target = torch.tensor([[0, 10], [3, -100], [11, 4], [5, 5], [7, 1]])
    calls = both_devices(ops.cross_entropy, random(5, 2, 11, dtype=dtype), target=target)
    assert set(calls) == {"npu_cross_entropy_loss"}


@on_npu
def test_the_loss_never_waits_and_peaks_near_the_size_of_its_gradient():
    logits = random(64, 4096, dtype=torch.bfloat16).npu().requires_grad_()
    target = torch.randint(4096, (64,)).npu()
    with counts.counting() as counted:
        ops.cross_entropy(logits, target).sum().backward()
    assert counted.total("synchronisations") == counted.total("slow operators") == 0
    assert counted.total("peak bytes") < 1.1 * logits.nbytes


@on_npu
def test_inputs_beyond_the_limits_take_the_portable_backend():
    assert not both_devices(norm, random(8), random(8))
    assert not both_devices(norm, random(0, 8), random(8))
    assert not both_devices(norm, random(2, 8, dtype=torch.float16), random(8).bfloat16())
    assert not both_devices(ops.swiglu, random(0, 8))
    assert not rope((2, 1, 1, 896), (2, 1, 1, 896))
    assert not rope((2, 1000, 1, 2), (2, 1, 1, 2))
    assert not rope((2, 40, 25, 2), (2, 1, 1, 2), interleaved=True)
    assert not rope((2, 2, 1, 2), (2, 2, 1, 2), interleaved=True)
    target = torch.tensor([1, 2])
    assert not both_devices(ops.cross_entropy, random(2, 4), target=target, label_smoothing=0.1)
    assert not both_devices(ops.cross_entropy, random(2, 4).half(), target=target)


@on_npu
def test_adamw_follows_torch_for_several_steps():
    references = [random(4, 3), random(5), random(), random(0)]
    params = [reference.npu() for reference in references]
    state = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    steps = [torch.zeros(()) for _ in params]
    hyper = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2}
    optimizer = torch.optim.AdamW(references, betas=(0.8, 0.9), foreach=False, **hyper)
    for _ in range(3):
        for reference in references:
            reference.grad = torch.randn_like(reference)
        grads = [reference.grad.npu() for reference in references]
        with counts.counting() as counted:
            ops.adamw(params, grads, *state, steps, beta1=0.8, beta2=0.9, **hyper)
        assert counted.total("slow operators") == 0
        optimizer.step()
    for param, reference in zip(params, references, strict=True):
        assert_near(param, reference, 1e-6)
    assert [step.item() for step in steps] == [3] * 4
