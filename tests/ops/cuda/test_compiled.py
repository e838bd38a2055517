"""The compiled formulas. Without a GPU they are traced whole, but no kernel is made of them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mindspeed_ext import ops
from mindspeed_ext.doctor import plain
from mindspeed_ext.ops.cuda import compiled
from tests.ops.cuda.kernels import DEVICE, ON_GPU, cuda_backend, placed
from tests.ops.formulas import assert_near, assert_same_function, randn
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def _compile_everything(patch):
    patch.setattr(compiled, "MIN_ELEMENTS", 1)
    if not ON_GPU:
        patch.setattr(compiled, "_has_compiler", lambda: True)
        patch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))


@pytest.fixture(autouse=True)
def _compiling():
    with cuda_backend() as patch:
        _compile_everything(patch)
        assert compiled.pays(torch.ones(1, device=DEVICE))
        yield


@both_precisions
def test_swiglu(dtype):
    for rows in (5, 9):  # The second size makes the rows dynamic.
        assert_same_function(placed(ops.swiglu), plain.swiglu, randn(rows, 2, 48, dtype=dtype))


@pytest.mark.parametrize(
    ("interleaved", "width", "table_batch", "dtype"),
    [(False, 16, 1, torch.bfloat16), (True, 8, 3, torch.float32), (False, 8, 1, torch.float32)],
)
def test_rope(interleaved, width, table_batch, dtype):
    cos, sin = randn(2, 5, table_batch, 1, width, dtype=dtype, seed=1)
    channel = torch.arange(width)
    partner = channel ^ 1 if interleaved else (channel + width // 2) % width
    sign = torch.where(partner > channel, -1, 1)

    def formula(x):
        return torch.cat([x[..., :width] * cos + x[..., partner] * sign * sin, x[..., width:]], -1)

    op = partial(placed(ops.rope), cos=cos, sin=sin, interleaved=interleaved)
    assert_same_function(op, formula, randn(5, 3, 2, 16, dtype=dtype))


@both_precisions
@pytest.mark.parametrize("width", [24, 128])
def test_rms_norm_adds_its_weights_gradient_into_a_buffer(dtype, width):
    x, weight = randn(70, 3, width, dtype=dtype), randn(width, dtype=dtype, seed=1)
    formula = partial(plain.rms_norm, eps=0.1)
    assert_same_function(placed(partial(ops.rms_norm, eps=0.1)), formula, x, weight)
    buffer, gain = torch.ones(width, device=DEVICE), weight.to(DEVICE).requires_grad_()
    ops.rms_norm(x.to(DEVICE), gain, 0.1, grad_buffer=buffer).sum().backward()
    assert_near(buffer.cpu(), 1 + formula(x.double(), torch.ones(width)).sum((0, 1)), 1e-2)


def _logits(dtype):
    logits = (3 * randn(7, 2, 40) + 500).to(dtype)
    logits[0, :, 20:] = -torch.inf
    return logits, (logits + 9 * randn(7, 2, 40, seed=1)).argmax(-1)


def _loss(logits, target):
    return F.cross_entropy(logits.movedim(-1, 1), target, reduction="none")


@both_precisions
def test_cross_entropy(dtype):
    logits, target = _logits(dtype)
    op = partial(placed(ops.cross_entropy), target=target)
    assert assert_same_function(op, partial(_loss, target=target), logits).dtype == torch.float32
    outside = placed(ops.cross_entropy)(logits, torch.full_like(target, -100))
    assert_near(outside, _loss(logits.double(), logits.argmax(-1)), 1e-5)


def _split_loss():
    logits, target = _logits(torch.float32)
    rank, world = torch.distributed.get_rank(), torch.distributed.group.WORLD
    with cuda_backend() as patch:
        _compile_everything(patch)
        loss = ops.cross_entropy(logits.requires_grad_().chunk(2, -1)[rank], target, group=world)
        (grad,) = torch.autograd.grad(loss.sum(), logits)
    (expected,) = torch.autograd.grad((whole := _loss(logits, target)).sum(), logits)
    assert_near(loss, whole, 1e-5)
    assert_near(grad.chunk(2, -1)[rank], expected.chunk(2, -1)[rank], 1e-5)


@pytest.mark.skipif(ON_GPU, reason="tests/cuda trains with a split vocabulary")
def test_cross_entropy_over_a_split_vocabulary():
    run_ranks(_split_loss, 2)


def test_deterministic_mode_and_a_disabled_compiler_take_the_portable_backend():
    x = torch.ones(4, device=DEVICE)
    with torch._dynamo.config.patch(disable=True):
        assert not compiled.pays(x)
    torch.use_deterministic_algorithms(True)
    try:
        assert not compiled.pays(x)
    finally:
        torch.use_deterministic_algorithms(False)
