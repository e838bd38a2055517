"""Adaptive sizes beside the collectives of real runs. Bytes, since these models fit in 1 MB."""

from dataclasses import replace

import pytest

from benchmarks.buffers import SILENT
from mindspeed_ext.hccl import buffers
from mindspeed_ext.hccl.traffic import Traffic, communicating_groups
from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release
from tests.patches.process_groups.recorder import Recorder
from tests.ranks import run_ranks
from tests.training import launch


def outcome(recorder):
    from mindspeed_ext.patches.process_groups import state

    return recorder.largest, state.current.layout, state.current.config


def check(ranks, *, exact=(), seen=()):
    """Every message fits; the groups in `exact` are also no larger than they must be."""
    (_, layout, config), largest = ranks[0], {}
    for recorded, *_ in ranks:
        largest |= {name: max(size, largest.get(name, 0)) for name, size in recorded.items()}
    needed = buffers.needed_bytes(Traffic(layout, config.job, config.imbalance))
    assert {*exact, *seen} <= largest.keys() <= communicating_groups(layout, config.job)
    assert {n: (size, needed[n]) for n, size in largest.items() if size > needed[n]} == {}
    assert all(config.hccl(n)["hccl_buffer_size"] * buffers.MB >= s for n, s in largest.items())
    assert {name: needed[name] for name in exact} == {name: largest[name] for name in exact}


def core_run(job, recorder=None):
    from mindspeed_ext.parity.trainer import Trainer

    recorder, trainer = recorder or Recorder(), Trainer(job)
    recorder.largest.clear()  # cutting weights both ways gathers each of them once
    trainer.forward_backward(0)
    trainer.optimizer.step()
    return outcome(recorder)


def core_job(world_size, model, layout, **ours):
    shape = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 192, "num_query_groups": 4}
    batch = {"seq_length": 256, "micro_batch_size": 2, "vocab_size": 512}
    flags = shape | batch | layout | model | ours
    flags |= {"num_experts": model.get("num_moe_experts"), "num_attention_heads": 8}
    flags |= {"swiglu": True, "group_query_attention": True, "use_distributed_optimizer": True}
    flags |= {"create_attention_mask_in_dataloader": False, "hccl_group_buffer_adaptive": True}
    return Job(
        world_size,
        model=shape | model,
        gpt={"share_embeddings_and_output_weights": True},
        layout=layout,
        ddp={"use_distributed_optimizer": True},
        flags=flags,
        **batch,
    )


TP2 = {"tensor_model_parallel_size": 2, "sequence_parallel": True}


def test_dense_tp_sp_pp_dp_with_the_distributed_optimizer():
    job = core_job(8, {}, TP2 | {"pipeline_model_parallel_size": 2})
    check(run_ranks(core_run, 8, job), exact={"tp", "pp", "embd"}, seen={"dp_cp"})


@pytest.mark.parametrize(
    ("dispatcher", "exact", "seen"),
    [
        pytest.param("alltoall", {"tp"}, {"ep", "ep_tp", "tp_ep_mp"}, marks=pytest.mark.lane),
        ("allgather", {"tp", "tp_ep_mp"}, ()),
    ],
)
def test_moe(dispatcher, exact, seen):
    model = {"num_moe_experts": 4, "moe_token_dispatcher_type": dispatcher}
    job = core_job(4, model, TP2 | {"expert_model_parallel_size": 2})
    check(run_ranks(core_run, 4, job), exact=exact, seen=seen)


@pytest.mark.parametrize("padding", [None, 1.5])
def test_the_worst_case_of_all_to_all_is_reached(padding):
    model = {"num_moe_experts": 2, "moe_token_dispatcher_type": "alltoall"}
    if padding:
        model |= {"moe_expert_capacity_factor": padding, "moe_pad_expert_input_to_capacity": True}
        model |= {"num_moe_experts": 4}
    job = core_job(4, model, {"expert_model_parallel_size": 2})
    check(run_ranks(core_run, 4, job), exact={"ep"}, seen={"ep_dp"})


CP4, TP4 = {"context_parallel_size": 4}, {"tensor_model_parallel_size": 4}
OVERLAP = {"use_cp_send_recv_overlap": True}
HYBRID = {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}
TWO_D = {"tp_2d": True, "tp_x": 2, "tp_y": 2, "enable_overlap_ag_with_matmul": True}
#: The layout, our flags, the groups whose size is exact, and the other groups that must be used.
SPLITS = [
    (CP4, OVERLAP | {"cp_window_size": 2}, "", "cp cp2 cp_ring_intra cp_ring_intra_overlap"),
    (CP4, {"context_parallel_algo": "ulysses_cp_algo", "num_query_groups": 2}, "cp", ""),
    (CP4, {"context_parallel_algo": "kvallgather_cp_algo", "seq_length": 1024}, "cp", ""),
    (CP4, HYBRID | OVERLAP, "cp_ulysses", "cp_ring cp2"),
    (
        CP4 | {"hierarchical_context_parallel_sizes": [2, 2], "cp_comm_type": "a2a+p2p"},
        {},
        "hcp",
        "",
    ),
    (
        TP4,
        TWO_D | OVERLAP,
        "tp nd1_dim1 nd1_dim2 ag_x_sd_rcv_overlap",
        "ag_y_sd_rcv_overlap tp_y_cp tp_y_cp_overlap",
    ),
    (
        TP4,
        {"use_nd_matmul": True, "nd1_dim1_size": 2, "nd2_dim1_size": 2},
        "tp nd1_dim1 nd1_dim2 nd2_dim1 nd2_dim2",
        "",
    ),
]


def split_runs():
    from megatron.core import parallel_state

    recorder, outcomes = Recorder(), []
    for layout, flags, *_ in SPLITS:
        model = {"num_layers": 1, "num_query_groups": flags.get("num_query_groups", 4)}
        job = replace(core_job(4, model, layout, **flags, kv_channels=8), microbatches=1)
        outcomes.append(core_run(replace(job, seq_length=job.flags["seq_length"]), recorder))
        recorder.largest = {}
        parallel_state.destroy_model_parallel()
    return outcomes


@pytest.mark.slow
def test_context_parallel_and_2d_groups():
    for (*_, exact, seen), *ranks in zip(
        SPLITS, *run_ranks(split_runs, 4, timeout=300), strict=True
    ):
        check(ranks, exact=exact.split(), seen=seen.split())


def loop_run(folder, argv):
    recorder = Recorder()
    launch.run_script(folder, argv)
    return outcome(recorder)


LOOP = """
    --mock-data --seq-length 256 --max-position-embeddings 256 --hidden-size 64 --train-iters 2
    --hccl-group-buffer-adaptive --timing-log-level 1
    --save checkpoints --save-interval 2 --tensor-model-parallel-size 2
"""
# Level 0, because at higher levels the CPU widens bf16 layers to fp32, which no NPU does.
BF16 = f"""
    {launch.LLAMA} --bf16 --optimization-level 0 --sequence-parallel
    --no-create-attention-mask-in-dataloader --use-distributed-optimizer
"""
PP2 = "--pipeline-model-parallel-size 2"
MOE = f"""
    {BF16} --num-experts 4 --expert-model-parallel-size 2 --moe-aux-loss-coeff 0.01
    --moe-token-dispatcher-type
"""


def run_loop(folder, world_size, flags):
    return run_ranks(loop_run, world_size, folder, f"{launch.BASE} {LOOP} {flags}".split())


@pytest.mark.slow
@launch.needs_script
@pytest.mark.parametrize(
    ("world_size", "flags"),
    [(8, f"{BF16} {PP2}"), (4, f"{MOE} alltoall --expert-parallel-order ep-tp-dp-pp")],
    ids=["dense", "alltoall"],
)
@pytest.mark.long
def test_megatrons_loop_uses_every_group_that_the_comparison_counts(tmp_path, world_size, flags):
    ranks = run_loop(tmp_path, world_size, flags)
    _, layout, config = ranks[0]
    silent = SILENT if release.at_least("0.13") else {"intra_dist_opt_instance"}
    check(ranks, exact={"tp"}, seen=communicating_groups(layout, config.job) - silent)


@pytest.mark.slow
@launch.needs_script
@pytest.mark.parametrize(
    ("flags", "exact"),
    [
        (f"{PP2} --num-layers-per-virtual-pipeline-stage 1 --log-params-norm", {"tp", "pp"}),
        (f"{MOE} allgather --expert-tensor-parallel-size 1", {"tp", "tp_ep_mp"}),
    ],
    ids=["interleaved", "allgather"],
)
@pytest.mark.long
def test_megatrons_loop_with_other_schedules(tmp_path, flags, exact):
    if release.at_least("0.16"):  # the format with the most metadata, as it is by default before
        flags += " --dist-ckpt-optim-fully-reshardable"
    check(run_loop(tmp_path, 4, flags), exact=exact, seen={"default_group"})
