"""Loss, every gradient, the norm and the update equal those of one process."""

import pytest
import torch

from tests.patches.tensor_parallel_2d.jobs import GPT2, failures, nd, two_d

GATHERS = {"enable_overlap_ag_with_matmul": True, "enable_backward_overlap_ag_with_matmul": True}
SUMS = {"enable_overlap_matmul_with_rs": True}
ULYSSES = {"context_parallel_algo": "ulysses_cp_algo"}
OVERLAP = {"use_cp_send_recv_overlap": True}
BIASED = {"add_bias_linear": True, "qk_layernorm": True, "layernorm_zero_centered_gamma": True}
CP2 = {"context_parallel_size": 2}
PP2 = {"pipeline_model_parallel_size": 2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MLP = {"recompute_granularity": "selective", "recompute_modules": ["layernorm", "mlp"]}
SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True}
SHARDED |= {"overlap_param_gather": True}


@pytest.mark.lane
def test_four_ranks():
    jobs = {
        "ulysses": two_d(2, 2, flags=ULYSSES | GATHERS, model=GPT2 | {"num_query_groups": 2}),
        "pipeline": two_d(1, 2, 4, SUMS, model=BIASED, layout=PP2),
        "nd": nd(4, 2, 4, model=BIASED),
    }
    assert failures(jobs) == {}


@pytest.mark.slow
@pytest.mark.long
def test_four_ranks_at_the_extremes():
    positions = {"position_embedding_type": "learned_absolute"}
    virtual = PP2 | {"virtual_pipeline_model_parallel_size": 2}
    tied = {"share_embeddings_and_output_weights": True}
    jobs = {
        "virtual": two_d(1, 2, 4, model={"num_layers": 4}, layout=virtual, gpt=tied, steps=1),
        "all x": two_d(4, 1, flags=GATHERS, model=GPT2, gpt=positions),
        "all y": two_d(1, 4, flags=SUMS | OVERLAP, layout={"recompute_granularity": "selective"}),
        "dp": two_d(1, 2, 4, model=BIASED, ddp=SHARDED, layout=FULL),
        "nd defaults": nd(4, 1, 1, model=GPT2),
        "nd sp": nd(4, 2, 2, model=BIASED, layout=MLP | {"sequence_parallel": True}),
        "nd cp": nd(2, 2, 1, world_size=4, layout=CP2 | {"sequence_parallel": True}),
    }
    assert failures(jobs) == {}


@pytest.mark.slow
def test_bf16_stays_within_its_rounding():
    half = {"bf16": True, "params_dtype": torch.bfloat16}
    jobs = {
        "rms": two_d(1, 2, flags=SUMS, model=half | {"fp32_residual_connection": True}, steps=1),
        "layer": two_d(1, 2, flags=GATHERS, model=half | GPT2, steps=1),
    }
    assert failures(jobs, tolerance=0.05) == {}


BRIEF = {"steps": 1, "microbatches": 1}
ONE = {"num_layers": 1}
EIGHT = {
    "ring": two_d(2, 2, 8, OVERLAP | GATHERS, model=ONE, layout=CP2 | FULL, ddp=SHARDED, **BRIEF),
    "ulysses": two_d(2, 2, 8, ULYSSES | SUMS, model=ONE | GPT2, layout=CP2, **BRIEF),
    "nd": nd(
        8, 4, 2, model=ONE | {"num_query_groups": 8}, layout={"sequence_parallel": True}, **BRIEF
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.lane if n == "ring" else pytest.mark.slow) for n in EIGHT],
)
def test_eight_ranks(name):
    """A world for each: every gloo group that a rank still holds keeps a thread polling."""
    assert failures({name: EIGHT[name]}) == {}
