import pytest
import torch

from mindspeed_ext.parity import Job, compare
from tests.patches.fused.levels import MOE, counting_ops
from tests.ranks import parity_report, run_ranks

pytestmark = pytest.mark.lane


def _train(level, ddp):
    from mindspeed_ext.parity.trainer import Trainer

    job = Job(model={"num_layers": 1}, ddp=ddp, flags={"optimization_level": level}, microbatches=1)
    trainer = Trainer(job)
    with counting_ops() as calls:
        steps = [trainer.step(number) for number in range(2)]
        in_megatron = calls["adamw"]
        other = torch.zeros(2, requires_grad=True)
        other.sum().backward()
        torch.optim.AdamW([other]).step()
    assert calls["adamw"] == in_megatron
    inner = getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])[0].optimizer
    state = inner.state_dict()
    return steps, {**state, "param_groups": repr(state["param_groups"])}, in_megatron


@pytest.mark.parametrize("ddp", [{}, {"use_distributed_optimizer": True}])
def test_step_and_state_equal_torch(ddp):
    (stock, stock_state, stock_calls), (fused, state, calls) = (
        run_ranks(_train, 1, level, ddp)[0] for level in (0, 1)
    )
    assert stock_calls == 0 < calls
    assert not compare(stock, [fused]).failures()
    assert state["param_groups"] == stock_state["param_groups"]
    torch.testing.assert_close(state["state"], stock_state["state"])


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


def test_expert_parallel_training_equals_one_stock_process():
    job = Job(2, model={**MOE, "num_layers": 1}, layout={"expert_model_parallel_size": 2})
    assert not parity_report(job).failures()
