"""Each feature on emulated NPUs, against one process on the CPU. A new feature joins this list."""

from dataclasses import replace

import pytest

from mindspeed_ext.parity import TOLERANCE, Job, compare
from mindspeed_ext.parity.job import MultimodalJob
from mindspeed_ext.patches import release
from tests import ranks
from tests.dist_train import configs
from tests.npu_emulator import counts, testing
from tests.parity.test_layouts import FULL_RECOMPUTE, GPT2, MOE, SHARDED, TIED, layout
from tests.patches.context_parallel import test_parity as cp
from tests.patches.context_parallel import training as cp_training
from tests.patches.documents import training as documents
from tests.patches.sharded_optimizer.runs import BF16, FP16, OFFLOAD, OVERLAP
from tests.patches.tensor_parallel_2d.jobs import two_d

lane, slow = pytest.mark.lane, pytest.mark.slow
BRIEF = {"steps": 2, "microbatches": 2}


def _train(job):
    from mindspeed_ext.parity import multimodal, trainer

    if isinstance(job, cp_training.BatchJob):
        return cp_training.train(job)
    if isinstance(job, documents.DocumentsJob):
        return documents.train(job)
    return (multimodal if isinstance(job, MultimodalJob) else trainer).train(job)


def beyond_rounding(job, report):
    if not (job.model.get("bf16") or job.model.get("fp16")):
        return report.failures(TOLERANCE)
    # The steps move a weight by only about 2%, so weights need a tighter bound.
    return report.failures(0.1) + [x for x in report.failures(0.01) if x.startswith("weights")]


def failures(job):
    (oracle,) = ranks.run_ranks(_train, 1, job.oracle())
    steps = testing.run_ranks(_train, job.world_size, job)
    return beyond_rounding(job, compare(oracle, steps))


def job(shape, model=None, world_size=2, **fields):
    return Job(world_size, {"num_layers": 2} | (model or {}), layout=shape, **BRIEF | fields)


def case(name, mark, job):
    return pytest.param(job, id=name, marks=mark)


# Every token goes to every expert, so rounding cannot change the routing.
MOE_BF16 = MOE | BF16 | {"moe_router_topk": 4}
BATCHED_SENDS = {"overlap_p2p_comm": False, "batch_p2p_comm": True}
has_stage_2 = pytest.mark.skipif(not release.at_least("0.16"), reason="stage 2 needs 0.16")
CASES = [
    case("tp-sp", lane, job(layout(tp=2, sp=True, **FULL_RECOMPUTE))),
    case("tp-gpt2-fp16", slow, job(layout(tp=2), GPT2 | FP16, gpt=TIED)),
    case("pp-tied", lane, job(layout(pp=2), gpt=TIED)),
    case("vpp", slow, job(layout(pp=2, vpp=2), {"num_layers": 4})),
    case("vpp-batched", lane, job(layout(pp=2, vpp=2, **BATCHED_SENDS), {"num_layers": 4})),
    case("ep", lane, job(layout(ep=2), MOE, ddp=SHARDED)),
    case("ep-bf16", lane, job(layout(ep=2), MOE_BF16, ddp=SHARDED)),
    case("ep-allgather", slow, job(layout(ep=2, dispatcher="allgather"), MOE)),
    case("expert-tp", slow, job(layout(tp=2, sp=True), MOE)),
    case("ring", lane, cp.job(2, 2, cp.CP)),
    case("ring-bf16", slow, cp.job(2, 2, cp.CP, model=BF16)),
    case("ring-packed", lane, cp.job(2, 2, f"{cp.CP} CP2", flags=cp.OVERLAP, **cp.PACKED)),
    case("ulysses-packed", lane, cp.job(2, 2, cp.CP, flags=cp.ULYSSES, **cp.PACKED)),
    case("packed", lane, replace(cp.job(1, 1, "", **cp.PACKED), steps=1)),
    case("documents-pp", lane, documents.job(2, layout(pp=2), BF16)),
    case("documents-ring", slow, documents.job(2, layout(context_parallel_size=2))),
    case("2d-tp", slow, two_d(2, 2, flags={"enable_overlap_ag_with_matmul": True}, steps=1)),
    case("2d-tp-sums", lane, two_d(1, 2, flags={"enable_overlap_matmul_with_rs": True})),
    case("stage-1", lane, job(layout(), ddp=OVERLAP, flags={"zero_stage": 1})),
    case("stage-2", (lane, has_stage_2), job(layout(), flags={"zero_stage": 2})),
    case("offload", lane, job(layout(), ddp=SHARDED, optimizer=OFFLOAD)),
    case("level-0", slow, job(layout(ep=2), MOE, flags={"optimization_level": 0})),
]


@pytest.mark.parametrize("job", CASES)
def test_matches_the_cpu(job):
    assert failures(job) == []


@pytest.mark.parametrize(
    "words",
    [pytest.param("vit:1 gpt:1", marks=lane), pytest.param("vit:gpt gpt:2,pp2", marks=slow)],
)
def test_dist_train_matches_the_cpu(tmp_path, words):
    fields = BRIEF | {"seq_length": 8, "model": {"num_layers": 2}}
    assert failures(MultimodalJob.for_config(configs.write(tmp_path, words), **fields)) == []


def _counted_step(job):
    from mindspeed_ext.parity.trainer import Trainer

    trainer = Trainer(job)
    for number in range(2):
        with counts.counting() as counted:
            for model in trainer.models:
                model.zero_grad_buffer()
            trainer.optimizer.zero_grad()
            trainer.run_schedule(number)
            trainer.optimizer.step()
    return [counted.total(kind) for kind in ("launches", "synchronisations")]


@lane
@pytest.mark.parametrize("ddp", [{}, SHARDED], ids=["replicated", "distributed"])
def test_a_steps_launches_do_not_grow_with_the_experts(ddp):
    """Each token takes all experts, so that none is idle."""
    models = [MOE_BF16 | {"num_moe_experts": n, "moe_router_topk": n} for n in (8, 32)]
    jobs = [job(layout(ep=2), model | {"add_bias_linear": False}, ddp=ddp) for model in models]
    few, many = (testing.run_ranks(_counted_step, 2, each) for each in jobs)
    assert few == many
