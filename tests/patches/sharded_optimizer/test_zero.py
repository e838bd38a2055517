"""`--zero-stage 2` on megatron.core."""

from contextlib import nullcontext

import pytest
import torch

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import compare
from mindspeed_ext.patches import release
from tests.patches.sharded_optimizer import runs
from tests.patches.sharded_optimizer.runs import BF16, CP, FP16, OVERLAP, TIED, UNCLIPPED, job
from tests.ranks import RankError, run_ranks

needs_fsdp = pytest.mark.skipif(not release.at_least("0.16"), reason="needs Megatron-FSDP")
ZERO = {"zero_stage": 2}
MOE = {"num_layers": 1, "num_moe_experts": 4, "moe_router_topk": 2}
GPT2 = {"num_layers": 1, "normalization": "LayerNorm", "add_bias_linear": True}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
EP = {"expert_model_parallel_size": 2}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
ON_FOUR_RANKS = {
    "dp-cp": {"layout": CP, "ddp": {"average_in_collective": True}},
    "hierarchical": {
        "layout": {
            "context_parallel_size": 4,
            "cp_comm_type": "a2a+p2p",
            "hierarchical_context_parallel_sizes": [2, 2],
        }
    },
    "dp-tp": {"layout": TP, "model": GPT2, "gpt": TIED},
    "dp-tp-ep": {
        "layout": TP | EP | {"expert_tensor_parallel_size": 1},
        "model": MOE,
        "ddp": OVERLAP,
    },
}


def assert_match_one_process(jobs, world_size):
    oracles = run_ranks(runs.train_all, 1, {name: job.oracle() for name, job in jobs.items()})[0]
    ranks = run_ranks(runs.train_all, world_size, jobs)
    failures = {n: compare(oracles[n], [rank[n] for rank in ranks]).failures() for n in jobs}
    assert not {name: found for name, found in failures.items() if found}


@needs_fsdp
@pytest.mark.lane
@pytest.mark.smoke
def test_two_ranks_match_one_process():
    jobs = {
        "tied": job(flags=ZERO, model=GPT2, gpt=TIED),
        "overlap": job(flags=ZERO, ddp=OVERLAP, layout=RECOMPUTE, model={"num_layers": 2}),
        "level 0": job(flags=ZERO | {"optimization_level": 0}),
        "experts": job(flags=ZERO, model=MOE, layout=EP if release.at_least("0.21") else {}),
    }
    if release.at_least("0.19"):
        jobs["tp"] = job(flags=ZERO, layout=TP)
        jobs["experts under tp"] = job(flags=ZERO, layout=TP, model=MOE)
    assert_match_one_process(jobs, 2)


@needs_fsdp
@pytest.mark.lane
def test_one_rank_matches_one_process_or_is_refused():
    refusal = pytest.raises(RankError, match="needs DP x CP above 1")
    with nullcontext() if release.at_least("0.19") else refusal:
        assert_match_one_process({"alone": job(flags=ZERO, model=MOE)}, 1)


@needs_fsdp
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_FOUR_RANKS)
def test_four_ranks_match_one_process(name):
    if "tp" in name and not release.at_least("0.21" if "ep" in name else "0.19"):
        pytest.skip("refused")
    assert_match_one_process({name: job(flags=ZERO, **ON_FOUR_RANKS[name])}, 4)


@needs_fsdp
@pytest.mark.lane
def test_one_microbatch_a_rank_trains_the_same_bits_as_ddp_through_an_overflow():
    """With more, the ranks' gradients are summed before the microbatches', and not after."""
    update = UNCLIPPED | {"hysteresis": 1}
    same = {"microbatches": 2, "update": update}
    plain = {
        (name, stage): job(**same, layout=layout, flags={"zero_stage": stage})
        for name, layout in (("fp32", {}), ("bf16", BF16))
        for stage in (0, 2)
    }
    for results in run_ranks(runs.train_all, 2, plain):
        for name in ("fp32", "bf16"):
            assert not runs.differing(results[name, 0], results[name, 2]), name
    same |= {"layout": FP16, "steps": 3}
    halved = {stage: job(**same, flags={"zero_stage": stage}) for stage in (0, 2)}
    for results in run_ranks(runs.train_all, 2, halved, runs.train_through_an_overflow):
        (expected, _), (steps, scales) = results[0], results[2]
        assert scales == [1024, 512, 512]
        assert not runs.differing(expected, steps, ["weights"])


def gradient_memory(job):
    """Over the weights' size: gradients after a step, and at their peak; optimizer state."""
    from tests.patches.sharded_optimizer import memory

    run = runs.trainer(job)
    with memory.watching_gradients(run.models[0]) as seen:
        step = run.step(0)
    whole = sum(piece.data.nbytes for piece in step.weights)
    state = memory.optimizer_bytes(run.optimizer, run.models[0])
    return seen[-1] / whole, max(seen) / whole, state / whole


@needs_fsdp
def test_only_a_shard_of_the_gradients_is_kept():
    same = {"model": {"num_layers": 8}, "microbatches": 4}
    jobs = {stage: job(**same, flags={"zero_stage": stage}) for stage in (0, 1, 2)}
    for results in run_ranks(runs.train_all, 2, jobs, gradient_memory):
        assert results[0] == pytest.approx((1, 1, 2), rel=0.03)
        assert results[1] == pytest.approx((1, 1, 1), rel=0.03)
        kept, peak, _ = results[2]
        assert 0.5 <= kept < 0.53
        assert kept < peak < 0.9


def refusals():
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    from mindspeed_ext import megatron_adaptor

    def wrap_in_ddp(stage):
        run = runs.trainer(job())
        megatron_adaptor.configure(zero_stage=stage)
        DistributedDataParallel(run.config, DistributedDataParallelConfig(), run.chunks[0])

    def start(**fields):
        runs.trainer(job(**{"flags": ZERO, "model": {"num_layers": 2}} | fields))

    cases = [
        ("is 3, not 0, 1 or 2", start, {"flags": {"zero_stage": 3}}),
        ("needs use_distributed_optimizer", wrap_in_ddp, {"stage": 1}),
    ]
    if release.at_least("0.16"):
        cases += [
            ("FullyShardedDataParallel", wrap_in_ddp, {"stage": 2}),
            (
                "--pipeline-model-parallel-size 2",
                start,
                {"layout": {"pipeline_model_parallel_size": 2}},
            ),
            ("-instances 2", start, {"ddp": {"num_distributed_optimizer_instances": 2}}),
            ("support --optimizer-cpu-offload", start, {"optimizer": runs.OFFLOAD}),
            ("support --optimizer sgd", start, {"update": {"optimizer": "sgd"}}),
            ("support --dist-train", start, {"flags": ZERO | {"dist_train": True}}),
        ]
        if not release.at_least("0.21"):
            cases.append(
                ("--expert-model-parallel-size 2 before", start, {"model": MOE, "layout": EP})
            )
        if not release.at_least("0.19"):
            cases.append(("size 2 before megatron-core 0.19", start, {"layout": TP}))
    else:
        cases.append(("cannot run before megatron-core 0.16", start, {}))
    for message, attempt, arguments in cases:
        with pytest.raises(ConfigError, match=message):
            attempt(**arguments)
    torch.distributed.barrier()
    return len(cases)


@pytest.mark.lane
def test_what_it_cannot_serve_is_refused_by_name_on_every_rank():
    assert min(run_ranks(refusals, 2)) >= 3
