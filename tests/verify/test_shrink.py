import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext.process_groups.flags import layout_from
from mindspeed_ext.verify.shrink import MOST_RANKS, changes, shrink

NAMES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


def job(world_size, **sizes):
    return {"world_size": world_size} | {NAMES.get(k, k): size for k, size in sizes.items()}


degree = st.sampled_from([1, 2, 3, 4, 6, 8])


@settings(max_examples=40)
@given(degree, degree, degree, degree, degree, degree)
def test_a_shrunk_layout_fits_and_keeps_every_axis(tp, pp, cp, ep, etp, more):
    values = job(pp * math.lcm(tp * cp, ep * etp) * more, tp=tp, pp=pp, cp=cp, ep=ep, etp=etp)
    small = shrink(values)
    before, after = (layout_from(v, v["world_size"]) for v in (values, small))
    assert after.world_size <= MOST_RANKS
    for axis in (*NAMES, "dp", "edp"):
        assert (getattr(after, axis) > 1) >= (getattr(before, axis) > 1), axis
    assert bool(changes(values, small)) == (before.world_size > MOST_RANKS)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (job(1024, tp=8, pp=16), job(16, tp=2, pp=4)),
        (job(512, tp=8, ep=64, etp=1), job(4, tp=2, ep=2, etp=1)),
        (
            job(256, cp=64, context_parallel_algo="hybrid_cp_algo", ulysses_degree_in_cp=8),
            job(8, cp=4, context_parallel_algo="hybrid_cp_algo", ulysses_degree_in_cp=2),
        ),
        (job(32, cp=32, cp_window_size=8), job(4, cp=4, cp_window_size=2)),
        (job(64, tp=16, tp_2d=True, tp_x=8, tp_y=2), job(8, tp=4, tp_2d=True, tp_x=2, tp_y=2)),
        (
            job(64, num_distributed_optimizer_instances=8),
            job(4, num_distributed_optimizer_instances=2),
        ),
        (job(64, tp=8, num_query_groups=4), job(4, tp=2, num_query_groups=1)),
    ],
)
def test_inner_structure_survives(values, expected):
    assert shrink(values) == expected
