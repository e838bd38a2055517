"""Every layout, on the fused path, against one process on stock layers."""

import pytest
import torch

from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release
from tests.ranks import parity_report

lane, smoke, slow = pytest.mark.lane, pytest.mark.smoke, pytest.mark.slow
biased = pytest.mark.skipif(not release.at_least("0.16"), reason="Megatron refuses expert biases")

MOE = {"num_layers": 2, "num_moe_experts": 4, "moe_router_topk": 2}
GPT2 = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "activation_func": torch.nn.functional.gelu,
    "add_bias_linear": True,
    "num_query_groups": 8,
}
TIED = {"share_embeddings_and_output_weights": True, "position_embedding_type": "learned_absolute"}
SHARDED = {"use_distributed_optimizer": True}
FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def layout(tp=1, pp=1, vpp=None, ep=1, etp=None, sp=False, dispatcher="alltoall", **more):
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "sequence_parallel": sp,
        "moe_token_dispatcher_type": dispatcher,
        "overlap_p2p_comm": vpp is not None,
        "batch_p2p_comm": vpp is None,
        **more,
    }


def case(name, world_size, shape, *marks, **job):
    return pytest.param(Job(world_size, layout=shape, **job), id=name, marks=marks)


DENSE = [
    case("one", 1, layout(), lane),
    case("tp2", 2, layout(tp=2), lane),
    case("tp2-sp", 2, layout(tp=2, sp=True), lane),
    case("pp2-tied", 2, layout(pp=2), lane, gpt=TIED),
    case("pp2-vpp2", 2, layout(pp=2, vpp=2), lane),
    case("dp2", 2, layout(), lane),
    case("dp2-sharded", 2, layout(), lane, ddp=SHARDED),
    case("dp2-sharded-averaged", 2, layout(), lane, ddp={**SHARDED, "average_in_collective": True}),
    case("dp2-overlap", 2, layout(), ddp={"overlap_grad_reduce": True, "bucket_size": 4000}),
    case("full-recompute", 2, layout(tp=2, sp=True, **FULL_RECOMPUTE), lane),
    case("selective-recompute", 1, layout(recompute_granularity="selective"), lane),
    case("gpt2-tp2-sp-pp2", 4, layout(tp=2, sp=True, pp=2), lane, model=GPT2, gpt=TIED),
    case(
        "recomputed-mlp-with-bias",
        1,
        layout(recompute_granularity="selective", recompute_modules=["layernorm", "mlp"]),
        lane,
        smoke,
        model=GPT2,
    ),
    case("qk-norm-tp2", 2, layout(tp=2), model={"qk_layernorm": True}),
    case("zero-centred", 2, layout(tp=2, sp=True), model={"layernorm_zero_centered_gamma": True}),
    case("tp2-no-initialization", 2, layout(tp=2, perform_initialization=False), lane),
    case("level0-tp2-sp", 2, layout(tp=2, sp=True), flags={"optimization_level": 0}),
    case("tp4-sp", 4, layout(tp=4, sp=True), slow),
    case("pp4", 4, layout(pp=4), slow),
    case("tp2-vpp2-dp2", 8, layout(tp=2, sp=True, pp=2, vpp=2), slow, ddp=SHARDED, gpt=TIED),
    case("pp-inside-dp", 4, layout(pp=2), slow, order="tp-cp-ep-pp-dp"),
]

EXPERT_SHAPES = {
    "one": (1, {}),
    "ep2": (2, {"ep": 2}),
    "tp2-ep2-etp1": (2, {"tp": 2, "sp": True, "ep": 2, "etp": 1}),
    "tp2-ep1-etp1": (2, {"tp": 2, "sp": True, "etp": 1}),
    "tp2-ep1-etp2": (2, {"tp": 2, "sp": True}),
    "tp1-ep1-etp2": (2, {"etp": 2}),
}
EXPERTS = [
    *(
        case(f"moe-{name}-{kind}", size, layout(**shape, dispatcher=kind), lane, model=MOE, ddp=ddp)
        for name, (size, shape) in EXPERT_SHAPES.items()
        for kind, ddp in (("alltoall", {}), ("allgather", SHARDED))
    ),
    *(
        case(
            f"moe-bias-{name}", 2, layout(**EXPERT_SHAPES[name][1]), lane, biased, model=MOE | GPT2
        )
        for name in ("ep2", "tp2-ep2-etp1", "tp2-ep1-etp1")
    ),
    case(
        "moe-level0-tp2-ep1-etp1",
        2,
        layout(tp=2, sp=True, etp=1),
        lane,
        model=MOE,
        flags={"optimization_level": 0},
    ),
    case(
        "moe-router-losses-per-token",
        2,
        layout(tp=2, sp=True),
        lane,
        smoke,
        model=MOE
        | {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1, "calculate_per_token_loss": True},
    ),
    case("moe-recompute", 2, layout(ep=2, **FULL_RECOMPUTE), model=MOE),
    case(
        "moe-shared-expert",
        2,
        layout(tp=2, sp=True, ep=2, etp=1),
        model={**MOE, "moe_shared_expert_intermediate_size": 32},
    ),
    *(
        case(f"moe-{name}-{kind}", size, layout(**shape, dispatcher=kind), slow, model=MOE, ddp=ddp)
        for name, size, shape in (
            ("tp2-ep2-etp2", 4, {"tp": 2, "sp": True, "ep": 2}),
            ("tp2-ep1-etp1-dp2", 4, {"tp": 2, "sp": True, "etp": 1}),
            ("tp2-ep2-etp1-pp2-dp2", 8, {"tp": 2, "sp": True, "ep": 2, "etp": 1, "pp": 2}),
        )
        for kind, ddp in (("alltoall", SHARDED), ("allgather", {}))
    ),
]


@pytest.mark.parametrize("job", DENSE + EXPERTS)
def test_layout_matches_one_process(job):
    failures = parity_report(job).failures()
    assert not failures, "\n".join(failures)


@lane
@pytest.mark.parametrize("ddp", [{}, SHARDED], ids=["plain", "sharded"])
def test_bf16_stays_within_its_rounding_of_fp32(ddp):
    shape = layout(tp=2, sp=True, bf16=True, params_dtype=torch.bfloat16)
    worst = parity_report(Job(4, layout=shape, ddp=ddp)).worst
    assert 1e-5 < worst["loss"][0] < 0.01
    assert worst["norm"][0] < 0.02
    assert worst["gradients"][0] < 0.15
    assert worst["weights"][0] < 0.02


def train_with_a_planted_bug(job):
    from mindspeed_ext.parity.trainer import Trainer

    trainer = Trainer(job)
    trainer.chunks[0].decoder.final_layernorm.weight.register_hook(lambda grad: grad * 1.001)
    return [trainer.step(number) for number in range(job.steps)]


def test_the_comparison_names_a_gradient_that_is_slightly_off():
    failures = parity_report(Job(2, layout=layout(tp=2)), train_with_a_planted_bug).failures()
    assert any(f.startswith("gradients") and "final_layernorm.weight" in f for f in failures)
