import pytest
import torch

from mindspeed_ext.parity import Job, compare
from tests.patches.fused_ops.levels import MOE, counting_ops
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane


def _trainer(level, distributed):
    from megatron.core import parallel_state

    from mindspeed_ext.parity.trainer import Trainer

    parallel_state.destroy_model_parallel()
    ddp, flags = {"use_distributed_optimizer": distributed}, {"optimization_level": level}
    trainer = Trainer(Job(model={"num_layers": 1}, ddp=ddp, flags=flags, microbatches=1))
    outer = getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])[0]
    return trainer, outer.optimizer


def _train(level, distributed):
    trainer, inner = _trainer(level, distributed)
    with counting_ops() as calls:
        steps = [trainer.step(number) for number in range(2)]
    assert bool(calls["adamw"]) == bool(level)
    return steps, inner.state_dict()


def _both_levels(distributed):
    (stock, stock_state), (fused, state) = (_train(level, distributed) for level in (0, 1))
    assert not compare(stock, [fused]).failures()
    assert state["param_groups"] == stock_state["param_groups"]
    torch.testing.assert_close(state["state"], stock_state["state"])

    other = torch.zeros(2, requires_grad=True)
    other.sum().backward()
    with counting_ops() as calls:
        torch.optim.AdamW([other]).step()
    assert other.any() and not calls


@pytest.mark.parametrize("distributed", [False, True])
def test_step_and_state_equal_torch(distributed):
    run_ranks(_both_levels, 1, distributed)


def _steps_after_resuming(level):
    trainer, inner = _trainer(level, distributed=True)
    trainer.step(0)
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())
    trainer.step(1)
    return {int(state["step"]) for state in inner.state.values()}


@pytest.mark.parametrize("level", [0, 1])
def test_a_resumed_optimizer_counts_each_step_once(level):
    assert run_ranks(_steps_after_resuming, 1, level) == [{2}]


def _losses_with_overlap(overlap):
    from mindspeed_ext.parity.trainer import Trainer

    ddp = {"overlap_grad_reduce": overlap, "overlap_param_gather": overlap, "bucket_size": 500}
    trainer = Trainer(Job(2, model=MOE, ddp={"use_distributed_optimizer": True, **ddp}))
    with counting_ops() as calls:
        steps = [trainer.step(number) for number in range(3)]
    assert calls["grouped_linear"]
    return [loss for step in steps for loss in step.losses.values()]


def test_grouped_experts_wait_for_overlapped_parameter_gathers():
    plain, overlapped = (run_ranks(_losses_with_overlap, 2, on)[0] for on in (False, True))
    assert overlapped == pytest.approx(plain, rel=1e-6)
