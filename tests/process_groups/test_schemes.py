"""The flags of context and 2D tensor parallelism, as `plan` and training both read them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext.cli import main
from mindspeed_ext.process_groups.flags import layout_from
from mindspeed_ext.process_groups.groups import ContextGroups, GroupInfo

CP8, TP8 = "--context-parallel-size 8", "--tensor-model-parallel-size 8"
HYBRID, TWO_D = f"{CP8} --context-parallel-algo hybrid_cp_algo", f"{TP8} --tp-2d --tp-x 4 --tp-y 2"


def plan(capsys, flags):
    assert main(["plan", "--world-size", "8", "--json", *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{CP8} --cp-comm-type ring", "'ring' must be one of p2p, a2a"),
        (f"{HYBRID} --cp-comm-type a2a", "means --cp-comm-type a2a+p2p, not a2a"),
        (f"{CP8} --context-parallel-algo adaptive_cp_algo", "Use megatron_cp_algo"),
        (HYBRID, "needs --ulysses-degree-in-cp"),
        (f"{HYBRID} --ulysses-degree-in-cp 3", "CP 8 is not divisible by --ulysses-degree-in-cp 3"),
        (f"{HYBRID} --ulysses-degree-in-cp 8", "leaves no ring"),
        (
            f"{HYBRID} --ulysses-degree-in-cp 2 --hierarchical-context-parallel-sizes 4 2",
            "degree 2",
        ),
        (f"{HYBRID} --ulysses-degree-in-cp 4 --num-attention-heads 6", "Ulysses degree 4 = 4"),
        (f"{CP8} --cp-window-size 3", "ring length 8 is not divisible by --cp-window-size 3"),
        (f"{CP8} --cp-window-size 8", "smaller than the ring's length, 8"),
        (f"{CP8} --cp-window-size 0", "at least 1, not 0"),
        (f"{CP8} --cp-window-size 2 --cp-comm-type a2a", "needs either ring or hybrid"),
        (f"{CP8} --seq-length 24", "chunks per rank 2 x CP 8 = 16"),
        (f"{TP8} --tp-x 2", "--tp-x 2 needs --tp-2d"),
        (f"{TWO_D} --tp-y 4", "--tp-x 4 x --tp-y 4 = 16 must equal TP 8"),
        (f"{TWO_D} --seq-length 6", "--seq-length 6 is not divisible by --tp-x 4"),
        (f"{TWO_D} --group-query-attention --num-query-groups 2", "2 is not divisible by --tp-x 4"),
        (f"{TWO_D} --use-fused-rmsnorm --normalization RMSNorm", "the norm spans ranks"),
        (f"{TWO_D} --num-experts 8", "--tp-2d does not support --num-experts"),
        (f"{TWO_D} --cp-window-size 2", "not --cp-window-size"),
        (f"{TWO_D} --use-nd-matmul", "both shard the MLP"),
        (f"{TWO_D} --enable-overlap-ag-with-matmul --enable-overlap-matmul-with-rs", "exclude"),
        (f"{TP8} --use-nd-matmul --nd2-dim1-size 3", "TP 8 is not divisible by --nd2-dim1-size 3"),
        (f"{TP8} --use-nd-matmul --hidden-size 36", "--hidden-size 36 is not divisible by TP 8"),
    ],
)
def test_refusals(capsys, flags, words):
    assert main(["plan", "--world-size", "8", *flags.split()]) != 0
    assert words in capsys.readouterr().err


def test_plan_shows_only_the_groups_that_are_on(capsys):
    plain = plan(capsys, f"{TP8} --hccl-group-buffer gtp_remat:1,tp_ep_gtp_remat_pp:8")
    assert plain["notes"] == []
    found = plan(capsys, f"{TWO_D} --hccl-group-buffer tp-y-cp:8 --ulysses-degree-in-cp 2")
    assert found["groups"].keys() - plain["groups"].keys() == {"nd1_dim1", "nd1_dim2", "tp_y_cp"}
    assert found["groups"]["tp_y_cp"] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert found["buffer_mb"]["tp_y_cp"] == 2 * 8
    assert found["notes"] == ["No effect on p2p attention: --ulysses-degree-in-cp."]


def test_gradients_of_a_double_ring_of_six_visit_every_rank():
    ring = GroupInfo(tuple(range(6)), 4)
    groups = ContextGroups("p2p", ring, ring.part(1), ring, ring.part(2))
    assert groups.across_windows(1) == [0, 3, 4, 1, 2, 5]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(*[st.integers(1, 3)] * 4, st.sampled_from(["tp-cp-dp-pp", "dp-tp-pp-cp", "tp-dp-cp-pp"]))
def test_tp_y_cp_joins_the_tp_y_groups_of_a_cp_group(x, y, cp, dp, order):
    values = {"tensor_model_parallel_size": x * y, "context_parallel_size": cp, "order": order}
    values |= {"tp_2d": True, "tp_x": x, "tp_y": y, "rank_offset": 5}
    layout = layout_from(values, x * y * cp * dp)
    tp_y = {rank: ranks for ranks in layout.groups("nd1_dim2") for rank in ranks}
    joined = {tuple(r for rank in ranks for r in tp_y[rank]) for ranks in layout.groups("cp")}
    assert set(map(tuple, layout.groups("tp_y_cp"))) == joined
