import pytest
import torch

from mindspeed_ext import ops
from tests.ops.formulas import TOLERANCE, assert_near, randn


@pytest.mark.lane
@pytest.mark.parametrize("weight_decay", [0.0, 0.3])
def test_follows_torch(weight_decay):
    params = [randn(37), randn(5, 7).T, randn(0), randn(19, dtype=torch.bfloat16), randn(8)[::2]]
    exact = [param.double() for param in params]
    settings = dict(lr=0.1, eps=1e-3, weight_decay=weight_decay)
    reference = torch.optim.AdamW(exact, betas=(0.8, 0.9), foreach=False, **settings)
    first, second = ([torch.zeros_like(param) for param in params] for _ in range(2))
    steps = [torch.tensor(0.0) for _ in params]
    for step in range(3):
        skipped = int(step == 0)  # The first parameter stays one step behind.
        grads = [randn(*param.shape, dtype=param.dtype, seed=step + 1) for param in params]
        for param, grad in zip(exact[skipped:], grads[skipped:], strict=True):
            param.grad = grad.double()
        reference.step()
        columns = [column[skipped:] for column in (params, grads, first, second, steps)]
        ops.adamw(*columns, beta1=0.8, beta2=0.9, **settings)
    assert [int(step) for step in steps] == [2, 3, 3, 3, 3]
    for param, expected, moment in zip(params, exact, second, strict=True):
        assert_near(param, expected, TOLERANCE[param.dtype])
        assert_near(moment, reference.state[expected]["exp_avg_sq"], TOLERANCE[param.dtype])
