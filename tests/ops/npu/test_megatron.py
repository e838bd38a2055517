"""Megatron trains on the NPU bodies, over the reference kernels, as it does on stock layers."""

import os

import pytest
import torch

from mindspeed_ext.local_ranks import loopback_environment
from mindspeed_ext.parity import TOLERANCE, Job, compare
from tests.npu_wheel import call
from tests.ops.npu import reference
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane

DENSE = {"num_layers": 2}
MOE = DENSE | {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 16}
# Every token goes to every expert, so rounding cannot change the routing.
MOE_BF16 = MOE | {"moe_router_topk": 4, "bf16": True, "params_dtype": torch.bfloat16}

EVERY_MODEL = {
    *("npu_fusion_attention", "npu_fusion_attention_grad", "npu_apply_adam_w.out"),
    *(
        f"npu_{op}{direction}"
        for op in ("rms_norm", "swiglu", "rotary_mul", "cross_entropy_loss")
        for direction in ("", "_backward")
    ),
}
GROUPED = {"npu_grouped_matmul"}
CASES = [
    (Job(model=DENSE, steps=2, microbatches=1), EVERY_MODEL, TOLERANCE),
    (Job(model=MOE, steps=2, microbatches=1), EVERY_MODEL | GROUPED, TOLERANCE),
    (
        Job(model=MOE_BF16, steps=2, microbatches=1),
        EVERY_MODEL | GROUPED | reference.experts.PERMUTATION,
        0.1,
    ),
]


def train(job):
    from mindspeed_ext.parity import trainer

    return trainer.train(job)


def train_on_npu_bodies(jobs):
    from mindspeed_ext import ops
    from mindspeed_ext.parity import trainer

    os.environ.update(loopback_environment())
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    results = []
    for job in jobs:
        calls = reference.install()
        with ops.use_body("npu"):
            results.append((trainer.train(job), set(calls)))
        trainer.parallel_state.destroy_model_parallel()
    return results


def test_dense_and_moe_models_match_stock():
    results = call(train_on_npu_bodies, [job for job, _, _ in CASES])
    for (job, fused, tolerance), (steps, called) in zip(CASES, results, strict=True):
        (stock,) = run_ranks(train, 1, job.oracle())
        assert called == fused
        assert compare(stock, [steps]).failures(tolerance) == []
