from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import buffers as reference
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import buffers
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.hccl.traffic import Traffic, communicating_groups
from mindspeed_ext.process_groups.flags import layout_from
from mindspeed_ext.process_groups.layout import Layout
from tests.process_groups.layouts import layouts

DENSE = JobShape(
    seq_length=8192,
    micro_batch_size=1,
    hidden_size=4096,
    num_layers=32,
    num_attention_heads=32,
    bf16=True,
    sequence_parallel=True,
)
MOE = replace(DENSE, seq_length=2048, num_experts=8, moe_token_dispatcher_type="alltoall")


@pytest.fixture(autouse=True)
def hccls_default_size(monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)


def sizes(layout, job, imbalance=-1):
    return buffers.adaptive_mb(Traffic(layout, job, imbalance))


def test_a_dense_job():
    found = sizes(Layout(32, tp=4, pp=2), DENSE)
    assert (found["tp"], found["pp"], found["dp_cp"]) == (64, 16, 200)
    assert {found[name] for name in ("default_group", "dp", "mp", "tp_dp", "cp", "ep_dp")} == {1}
    assert sizes(Layout(32, tp=4, pp=2), replace(DENSE, sequence_parallel=False))["pp"] == 64
    assert sizes(Layout(16384, tp=4, pp=2), DENSE)["dp"] == 32  # 16 KiB for each of 2048 members


def test_the_attention_mask_that_tp_ranks_are_sent_counts():
    long = replace(DENSE, seq_length=12288)
    assert sizes(Layout(4, tp=4), long)["tp"] == 144
    masked_in_kernel = replace(long, create_attention_mask_in_dataloader=False)
    assert sizes(Layout(4, tp=4), masked_in_kernel)["tp"] == 96


def test_expert_groups_follow_the_dispatcher_and_the_imbalance():
    layout = Layout(16, tp=2, ep=8)  # 1024 tokens of 8 KiB a rank; each goes to two experts
    for imbalance, ep in ((-1, 64), (1.5, 24), (100, 64)):
        found = sizes(layout, MOE, imbalance)
        assert (found["ep"], found["ep_tp"], found["tp_ep_mp"]) == (ep, 2 * ep, 1)
    found = sizes(layout, replace(MOE, moe_token_dispatcher_type="allgather"))
    assert (found["ep"], found["tp_ep_mp"]) == (1, 128)


@pytest.mark.parametrize(("kind", "size"), [("p2p", 16), ("a2a", 64), ("all_gather", 64)])
def test_context_parallel_groups_by_arithmetic(kind, size):
    # 8192 tokens a rank; a TP rank's keys are 512 wide and its queries 2048.
    # A ring or a gather takes half of the key heads at a time.
    # To share 4 key heads among 8 ranks, Ulysses sends each of them twice.
    job = replace(DENSE, seq_length=65536, group_query_attention=True, num_query_groups=8)
    values = {"tensor_model_parallel_size": 2, "context_parallel_size": 8, "cp_comm_type": [kind]}
    values["ulysses_degree_in_cp"] = 2
    assert sizes(layout_from(values, 16), job)["cp"] == size


@given(layouts(), st.sampled_from([DENSE, replace(MOE, num_experts=288), JobShape(16, 1, 8)]))
def test_every_group_gets_a_size_no_larger_than_hccls_default(layout, job):
    found = sizes(layout, job)
    assert found.keys() == layout.families.keys()
    assert all(1 <= size <= 200 for size in found.values())
    larger = sizes(layout, replace(job, micro_batch_size=2))
    assert all(larger[name] >= size for name, size in found.items())


def test_hccl_buffsize_moves_the_limit(monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "48")
    assert sizes(Layout(8, tp=4), DENSE)["tp"] == 48
    monkeypatch.setenv("HCCL_BUFFSIZE", "big")
    with pytest.raises(ConfigError, match="HCCL_BUFFSIZE must be"):
        sizes(Layout(8, tp=4), DENSE)


def test_memory_is_twice_the_buffers_of_groups_that_communicate():
    layout = Layout(4, tp=2)
    talking = communicating_groups(layout, DENSE)
    assert talking == {"default_group", "tp", "dp", "dp_cp", "mp"}

    def total(**own):
        options = {name: own.get(name, {}) for name in layout.families}
        return sum(map(sum, buffers.memory_mb(layout, options, talking).values()))

    assert total(tp={"hccl_buffer_size": 10}, tp_dp={"hccl_buffer_size": 999}) == 2 * (10 + 4 * 200)
    shared = {"hccl_buffer_name": "one"}
    assert total(tp=shared, mp=shared | {"hccl_buffer_size": 10}) == 2 * 4 * 200


def test_our_reading_of_mindspeeds_rules_gives_its_worked_example():
    found = reference.mindspeed_mb(Layout(8, tp=4, pp=2), DENSE)
    assert (found["tp"], found["pp"]) == (64, 16)
