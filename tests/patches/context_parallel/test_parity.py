"""Each algorithm against one process on stock layers, with other features mixed in."""

from dataclasses import replace

import pytest
import torch

from tests.parity.test_layouts import FULL_RECOMPUTE, GPT2, MOE, SHARDED, TIED, layout
from tests.patches.context_parallel.training import BatchJob, train
from tests.ranks import parity_report

lane, slow = pytest.mark.lane, pytest.mark.slow

CP = "CONTEXT_PARALLEL_GROUP"
LEVELS = "HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L0 HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L1"
OVERLAP = {"use_cp_send_recv_overlap": True}
ULYSSES = {"context_parallel_algo": "ulysses_cp_algo"}
HYBRID = {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}
WINDOWS = {"cp_window_size": 2}
PACKED = {"batch": "packed", "seq_length": 64, "micro_batch_size": 1}
SELECTIVE = {"recompute_granularity": "selective"}
BALANCED = MOE | {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}
PER_TOKEN = {"calculate_per_token_loss": True}


def job(world_size, cp, traffic, shape=None, model=None, **fields):
    return BatchJob(
        world_size,
        layout=layout(**shape or {}, context_parallel_size=cp),
        model={"num_layers": 2} | (model or {}),
        traffic=frozenset(traffic.split()),
        **{"steps": 2, "microbatches": 2, "seq_length": 32} | fields,
    )


def case(name, mark, *args, **fields):
    return pytest.param(job(*args, **fields), id=name, marks=mark)


CASES = [
    case("ring-packed", lane, 2, 2, f"{CP} CP2", SELECTIVE, flags=OVERLAP, **PACKED),
    case(
        "ulysses-ring-gather-by-layer-level0-masks",
        lane,
        *(2, 2, CP, {"cp_comm_type": ["a2a", "p2p", "all_gather"]}),
        model={"num_layers": 3, "num_query_groups": 1},
        flags={"optimization_level": 0},
        batch="documents",
    ),
    case(
        "hybrid-double-ring-masks",
        lane,
        *(8, 8, "CP_ULYSSES CP_RING CP2 CP_RING_INTRA CP_RING_INTRA_OVERLAP"),
        flags=HYBRID | WINDOWS | OVERLAP,
        batch="documents",
        microbatches=1,
    ),
    case("ring-tp2-sp-recompute", (), 4, 2, CP, {"tp": 2, "sp": True, **FULL_RECOMPUTE}),
    case("ulysses-pp2-gpt2", (), 4, 2, CP, {"pp": 2}, GPT2, gpt=TIED, flags=ULYSSES),
    case("ring-ep2-window", (), 2, 2, CP, {"ep": 2}, MOE | {"window_size": (5, 0)}, ddp=SHARDED),
    case("router-losses", lane, 2, 2, CP, {"ep": 2}, BALANCED, steps=1),
    case(
        "router-losses-per-sequence-and-token",
        lane,
        *(2, 2, CP),
        model=BALANCED | PER_TOKEN | {"moe_router_load_balancing_type": "seq_aux_loss"},
        batch="documents",
        steps=1,
    ),
    case(
        "hierarchical-packed-per-token",
        slow,
        *(4, 4, LEVELS, {"cp_comm_type": "a2a+p2p", "hierarchical_context_parallel_sizes": [2, 2]}),
        model=PER_TOKEN,
        **PACKED,
    ),
    case("double-ring-6", slow, 6, 6, f"{CP} CP_RING_INTRA", flags=WINDOWS, seq_length=24),
    case("ring-tp2-vpp2", slow, 8, 2, CP, {"tp": 2, "pp": 2, "vpp": 2}, {"num_layers": 4}),
    case(
        "ulysses-tp2-ep4-dp2",
        slow,
        *(8, 2, CP, {"tp": 2, "sp": True, "ep": 4, "etp": 1}, MOE),
        flags=ULYSSES | {"optimization_level": 1},
        ddp=SHARDED,
    ),
]


@pytest.mark.parametrize("job", CASES)
def test_matches_one_process(job):
    assert parity_report(job, train, train).failures() == []


@slow
def test_bf16_stays_within_its_rounding():
    halved = job(2, 2, CP, model={"bf16": True, "params_dtype": torch.bfloat16})
    report = parity_report(halved, train, train)
    assert report.failures(0.1) == []
    # The steps move a weight by only about 2%, so weights need a bound that standing still breaks.
    still = parity_report(replace(halved, optimizer={"lr": 0.0}), train, train)
    assert report.worst["weights"][0] < 0.01 < still.worst["weights"][0]
