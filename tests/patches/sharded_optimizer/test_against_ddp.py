"""The distributed optimizer, with and without overlap and offloading, against plain DDP."""

import pytest

from tests.patches.sharded_optimizer import runs
from tests.patches.sharded_optimizer.runs import (
    BF16,
    CP,
    FP16,
    OFFLOAD,
    OVERLAP,
    SHARDED,
    TIED,
    UNCLIPPED,
    job,
)
from tests.ranks import run_ranks

PRECISIONS = {"fp32": {}, "bf16": BF16, "fp16": FP16}
#: Megatron's default for fp16 is to keep the gradients in fp16 too.
HALF_GRADIENTS = {"grad_reduce_in_fp32": False}
EVERYTHING = {"ddp": SHARDED | OVERLAP, "optimizer": OFFLOAD}
PARTLY = OFFLOAD | {"optimizer_offload_fraction": 0.5, "overlap_cpu_optimizer_d2h_h2d": True}


@pytest.mark.lane
def test_two_replicas_train_the_same_bits_as_ddp():
    jobs = {}
    for name, layout in PRECISIONS.items():
        same = {"layout": layout, "update": UNCLIPPED}
        jobs[name, "ddp"] = job(**same)
        jobs[name, "sharded"] = job(**same, flags={"zero_stage": 1})
        jobs[name, "everything"] = job(**same, **EVERYTHING)
    over_cp = {"layout": CP, "update": UNCLIPPED}
    jobs["cp", "ddp"], jobs["cp", "everything"] = job(**over_cp), job(**over_cp, **EVERYTHING)
    jobs["bf16", "partly"] = job(layout=BF16, update=UNCLIPPED, ddp=SHARDED, optimizer=PARTLY)
    for results in run_ranks(runs.train_all, 2, jobs):
        for (name, kind), steps in results.items():
            assert not runs.differing(results[name, "ddp"], steps), (name, kind)
        assert runs.differing(results["fp32", "ddp"], results["bf16", "ddp"])
        unscaled = runs.errors(results["fp32", "ddp"], results["fp16", "everything"])
        assert unscaled["gradients"] < 0.05


@pytest.mark.lane
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    same = {"layout": FP16, "update": UNCLIPPED | {"hysteresis": 1, "loss_scale_window": 2}}
    jobs = {
        "ddp": job(**same, steps=4, ddp=HALF_GRADIENTS),
        "sharded": job(**same, steps=4, ddp=SHARDED | HALF_GRADIENTS),
        "everything": job(
            **same, steps=4, ddp=SHARDED | OVERLAP | HALF_GRADIENTS, optimizer=OFFLOAD
        ),
    }
    for results in run_ranks(runs.train_all, 2, jobs, runs.train_through_an_overflow):
        for name, (steps, scales) in results.items():
            assert scales == [1024, 512, 512, 1024], name
            assert [step.norm is None for step in steps] == [False, True, False, False]
            assert not runs.differing(steps[:1], steps[1:2], ["weights"])
            assert runs.differing(steps[1:2], steps[2:3], ["weights"])
            assert not runs.differing(results["ddp"][0], steps, ["weights"]), name


def test_clipping_on_three_replicas_matches_ddp_within_rounding():
    """Three ranks cut the shards unevenly, and sum the gradients and the norm in another order."""
    same = {"world_size": 3, "microbatches": 3, "update": {"clip_grad": 0.05}}
    jobs = {
        "ddp": job(**same),
        "sharded": job(**same, ddp=SHARDED),
        "everything": job(**same, **EVERYTHING),
        "unclipped": job(**same | {"update": UNCLIPPED}, ddp=SHARDED),
    }
    for results in run_ranks(runs.train_all, 3, jobs):
        assert all(step.norm > 0.5 for step in results["ddp"])
        assert runs.errors(results["ddp"], results["unclipped"])["weights"] > 1e-4
        for name in ("sharded", "everything"):
            assert max(runs.errors(results["ddp"], results[name]).values()) < 1e-5, name


@pytest.mark.slow
def test_state_is_sharded_over_dp_and_cp_together():
    same = {"world_size": 4, "layout": CP}
    jobs = {
        "ddp": job(**same),
        "sharded": job(**same, ddp=SHARDED),
        "all": job(**same, **EVERYTHING),
    }
    ranks = run_ranks(runs.train_all, 4, jobs, train_and_count)
    for results in ranks:
        for name in ("sharded", "all"):
            assert max(runs.errors(results["ddp"][0], results[name][0]).values()) < 1e-5
            assert results[name][1] / results["ddp"][1] == pytest.approx(1 / 4, rel=0.05)


def train_and_count(job):
    run = runs.trainer(job)
    steps = [run.step(number) for number in range(job.steps)]
    return steps, sum(param.numel() for param in run.optimizer.get_parameters())


@pytest.mark.lane
@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_tied_embedding_starts_its_own_bucket_at_any_hidden_size(world_size):
    """With these sizes, what precedes the embedding ends half-way into a bucket's padding."""
    layout = {"pipeline_model_parallel_size": 2}
    same = {"world_size": world_size, "gpt": TIED, "layout": layout, "update": UNCLIPPED}
    jobs = {
        (hidden, name): job(**same, model={"num_layers": 2, "hidden_size": hidden}, ddp=ddp)
        for hidden in (40, 72)
        for name, ddp in (("ddp", {}), ("sharded", SHARDED))
    }
    for results in run_ranks(runs.train_all, world_size, jobs):
        for hidden in (40, 72):
            pairs = results[hidden, "ddp"], results[hidden, "sharded"]
            assert not runs.differing(*pairs)
