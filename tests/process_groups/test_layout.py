import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups import summary
from mindspeed_ext.process_groups.layout import Layout
from tests.process_groups.layouts import layouts


def test_a_worked_layout():
    layout = Layout(16, tp=2, pp=2, ep=2)
    assert layout.groups("ep")[:3] == [[0, 2], [1, 3], [4, 6]]
    assert layout.groups("ep_tp")[:2] == [[0, 1], [2, 3]]
    assert layout.groups("ep_dp")[:2] == [[0, 4], [1, 5]]
    assert layout.groups("tp_ep_mp")[:2] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert layout.groups("embd")[0] == [0, 8]


def test_ep_inside_expert_tp_keeps_all_to_all_within_a_node():
    stock = Layout(64, tp=2, pp=2, ep=8)
    inside = replace(stock, expert_order="ep-tp-dp-pp")
    assert stock.families["ep"][0].crossing(8) == 8
    assert inside.families["ep"][0].crossing(8) == 0
    assert inside.groups("ep")[0] == list(range(8))
    assert inside.groups("ep_tp")[0] == [0, 8]
    assert inside.ep_inside_tp and not stock.ep_inside_tp


@given(layouts() | layouts(expert_order=True))
def test_every_family_but_the_embeddings_partitions_the_world(layout):
    for name, families in layout.families.items():
        for family in families if "embd" not in name else ():
            assert sorted(rank for ranks in family for rank in ranks) == list(layout.ranks)
            assert all(ranks == sorted(ranks) and len(ranks) == family.size for ranks in family)


@given(layouts(expert_order=True))
def test_an_expert_order_changes_only_expert_groups_and_keeps_pipelines(layout):
    stock = replace(layout, expert_order=None)
    assert list(layout.expert.along("pp")) == layout.groups("pp")
    for name in layout.families:
        assert "ep" in name or layout.groups(name) == stock.groups(name)
    for ranks in layout.groups("ep_dp"):
        assert len({layout.stock_expert_shard(rank) for rank in ranks}) == 1
    for ranks in stock.groups("tp_ep_pp"):
        assert [stock.stock_expert_shard(rank) for rank in ranks] == list(range(len(ranks)))


@given(layouts(), st.integers(1, 20))
def test_an_offset_shifts_every_rank(layout, offset):
    shifted = replace(layout, rank_offset=offset)
    for name in layout.families:
        assert shifted.groups(name) == [[r + offset for r in g] for g in layout.groups(name)]


@given(layouts(), st.integers(1, 16))
def test_crossing_counts_the_groups_on_several_nodes(layout, per_node):
    for family, *_ in layout.families.values():
        nodes = [{rank // per_node for rank in ranks} for ranks in family]
        assert family.crossing(per_node) == sum(len(n) > 1 for n in nodes)


def test_a_refusal_gives_the_arithmetic_and_the_nearest_sizes():
    with pytest.raises(ConfigError) as refusal:
        Layout(12, tp=4, pp=2)
    assert str(refusal.value) == (
        "world size 12 is not divisible by TP 4 x CP 1 x PP 2 = 8 (12 = 1 x 8 + 4). "
        "Nearest sizes that divide: world size 8 or 16; TP 3 or 6; PP 1 or 3."
    )


@given(st.integers(1, 300), *[st.integers(1, 6)] * 4)
def test_the_suggested_world_sizes_work_and_are_the_nearest(world, tp, pp, cp, ep):
    def works(size):
        return size % (tp * cp * pp) == 0 and size % (tp * ep * pp) == 0

    if works(world):
        assert Layout(world, tp=tp, pp=pp, cp=cp, ep=ep).dp == world // (tp * cp * pp)
        return
    with pytest.raises(ConfigError) as refusal:
        Layout(world, tp=tp, pp=pp, cp=cp, ep=ep)
    named = re.search(r"divide: world size ([\d or]+)", str(refusal.value))[1].split(" or ")
    assert int(named[-1]) > world
    between = range(int(named[0]) if len(named) == 2 else 1, int(named[-1]) + 1)
    assert [str(size) for size in between if works(size)] == named


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"ep": 3}, "expert TP 1 x EP 3 x PP 1 = 3 .*world size 15 or 18; EP 2 or 4"),
        ({"tp": 0}, "TP must be a whole number of at least 1, not 0"),
        ({"expert_tp": 0}, "expert TP must be"),
        ({"cp": 4, "cp_levels": (2, 4)}, "2 x 4 = 8 must multiply to CP 4"),
        ({"optimizer_instances": 3}, "DP x CP size 16 is not divisible by optimizer instances 3"),
        ({"ep": 8, "optimizer_instances": 4}, "expert DP size 2 is not divisible"),
        ({"order": "tp-xp-dp"}, "order 'tp-xp-dp' must join axes"),
        ({"expert_order": "ep-ep-dp"}, "each at most once"),
        ({"ep": 2, "expert_order": "tp-dp-pp"}, "leaves out ep, whose size is 2"),
        ({"pp": 2, "ep": 2, "expert_order": "ep-pp-tp-dp"}, "pipeline groups must match"),
        ({"pp": 2, "ep": 2, "order": "tp-cp-ep-pp-dp"}, "pipeline groups must match"),
        ({"pp": 2, "ep": 2, "order": "pp-tp-ep-dp"}, "DP 8 and expert DP 4 to be equal"),
        ({"ep": 2, "optimizer_instances": 2, "expert_order": "dp-ep"}, "must leave dp where"),
    ],
)
def test_layouts_that_cannot_work_are_refused(sizes, message):
    with pytest.raises(ConfigError, match=message):
        Layout(16, **sizes)


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "3"),
        ([0, 8], "0,8"),
        (range(4, 4096), "4-4095"),
        (range(1, 64, 8), "1-57 by 8"),
        ([0, 1, 8, 9], "0,1,8,9"),
        ([0, 1, 8, 9, 16, 17, 24, 25], "0,1,8,...,25"),
    ],
)
def test_rank_lists_are_shortened(ranks, text):
    assert summary.shorten(ranks) == text
