import pytest
import torch
import torch.nn.functional as F

from mindspeed_ext import settings
from tests.ops.formulas import assert_near, randn
from tests.patches.fused_ops.levels import in_rank


def _split_vocabulary():
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    rank, vocab = torch.distributed.get_rank(), 12
    whole = (5 * randn(4, 3, vocab)).requires_grad_()
    target = torch.arange(12).view(4, 3)

    def run(target, smoothing):
        mine = whole.detach().chunk(2, dim=-1)[rank].requires_grad_()
        loss = vocab_parallel_cross_entropy(mine.clone(), target, smoothing)
        return loss, *torch.autograd.grad(loss.square().sum(), mine)

    for smoothing in (0.0, 0.2):
        spread = smoothing * vocab / (vocab - 1)
        expected = F.cross_entropy(whole.mT, target, reduction="none", label_smoothing=spread)
        (expected_grad,) = torch.autograd.grad(expected.square().sum(), whole)
        loss, grad = run(target, smoothing)
        assert_near(loss, expected, 1e-6)
        assert_near(grad, expected_grad.chunk(2, dim=-1)[rank], 1e-6)

    ignored = target.masked_fill(target % 5 == 0, -100)
    with settings.override(optimization_level=0):
        stock = run(ignored, 0.0)
    for ours, theirs in zip(run(ignored, 0.0), stock, strict=True):
        assert_near(ours, theirs, 1e-6)


@pytest.mark.lane
def test_loss_over_a_split_vocabulary():
    in_rank(_split_vocabulary, ranks=2)
