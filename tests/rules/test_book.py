"""What the rulebook refuses, where, and in which words."""

import json

import pytest

from mindspeed_ext import rules
from mindspeed_ext.cli import main
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.rules import facts
from mindspeed_ext.rules.rule import Condition
from tests.dist_train import configs
from tests.ranks import run_ranks

TP, EP, ETP = (f"{x}_parallel_size" for x in ("tensor_model", "expert_model", "expert_tensor"))
NO_NVIDIA = frozenset((*facts.CUDA_PACKAGES, "nvidia_resiliency_ext"))
NPU, CUDA = facts.Site("0.21.0", "npu", NO_NVIDIA), facts.Site("0.21.0", "cuda", frozenset())
STAGE_2, HA = {"zero_stage": 2}, {"enable_high_availability": True}
TE, OFFLOAD = {"transformer_impl": "transformer_engine"}, {"optimizer_cpu_offload": True}


def on(release):
    return NPU._replace(release=release)


@pytest.mark.parametrize(
    ("text", "holds", "fails"),
    [
        ("x", [True, 2, "a", [1]], [None, False, 0, "none", []]),
        ("x=a|2", ["a", 2, ["b", "a"]], [None, "b", []]),
        ("x!=a|2", ["b", 0, False], [None, "a", 2]),
        ("x>1", [2, 1.5], [None, 1, "2"]),
        ("x<2", [1, -2], [None, 2]),
        ("x!=1|$y", [2], [None, 1, 3]),
        ("not x=2", [None, 1], [2]),
    ],
)
def test_conditions(text, holds, fails):
    (condition,) = Condition.parse_all(text)
    assert [x for x in holds + fails if condition.holds({"x": x, "y": 3})] == holds


@pytest.mark.parametrize(
    ("values", "refused_on", "passes_on", "words"),
    [
        ({"fp8": "hybrid"}, NPU, CUDA, "--fp8-format hybrid needs transformer_engine"),
        ({"recompute_modules": ["mlp", "moe_act"]}, NPU, CUDA, "--recompute-modules moe_act"),
        ({"cuda_graph_impl": "local"}, NPU, CUDA, "--cuda-graph-impl local needs CUDA"),
        ({"use_megatron_fsdp": True}, NPU, CUDA, "--zero-stage 2 takes its place"),
        ({"moe_paged_stash": True}, CUDA._replace(lacks=NO_NVIDIA), CUDA, "needs triton"),
        ({"moe_router_dtype": "fp64"}, NPU, NPU._replace(device="cpu"), "compute in fp32"),
        ({"async_save": True}, NPU, on("0.19.0"), "nvidia-resiliency-ext"),
        (TE | {"reset_attention_mask": True}, CUDA, NPU, "pass --transformer-impl local"),
        (TE | {"context_parallel_size": 2, "cp_window_size": 2}, CUDA, NPU, "does not read"),
        (TE | {"context_parallel_size": 2, "softmax_type": "learnable"}, NPU, CUDA, "unfused"),
        (OFFLOAD | {"exp_avg_dtype": "fp16"}, NPU, CUDA, "keeps fp32 state"),
        (OFFLOAD | HA, CUDA, NPU, "on Transformer Engine or apex"),
        (STAGE_2, on("0.12.1"), on("0.16.1"), "before megatron-core 0.16"),
        (STAGE_2 | {TP: 2}, on("0.16.1"), on("0.19.0"), "size 2 before megatron-core 0.19"),
        (STAGE_2 | {EP: 2}, on("0.19.0"), NPU, "size 2 before megatron-core 0.21"),
        (STAGE_2 | {TP: 2, ETP: 4}, on("0.19.0"), NPU, "size 4 before megatron-core 0.21"),
        (STAGE_2 | {"world_size": 1}, on("0.16.1"), on("0.19.0"), "DP x CP above 1"),
        (HA | {"zero_stage": 1, "num_experts": 2, EP: 2}, on("0.12.1"), on("0.16.1"), "experts'"),
    ],
)
def test_a_rule_holds_only_on_its_releases_and_devices(values, refused_on, passes_on, words):
    layout = facts.layout_of(values) if "world_size" in values else None
    (problem,) = rules.broken(values, refused_on, layout)
    assert words in problem
    assert rules.broken(values, passes_on, layout) == rules.broken(values, layout=layout) == []


def plan(capsys, line, status=2, command="plan"):
    assert main([command, "--world-size", *line.split()]) == status
    out, err = capsys.readouterr()
    return err if status else json.loads(out)


@pytest.mark.parametrize("command", ["plan", "verify"])
def test_every_broken_rule_is_named_at_once(capsys, command):
    line = "8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --zero-stage 2"
    said = plan(capsys, f"{line} --enable-high-availability --no-load-rng", command=command)
    for words in (
        "--zero-stage 2 does not support --pipeline-model-parallel-size 2: ",
        "--zero-stage 2 does not support --enable-high-availability: ",
        "--enable-high-availability has too few replicas: the DP x CP size is 1",
        "--enable-high-availability does not support --no-load-rng: ",
    ):
        assert f"\n  {words}" in said


def test_plan_asks_for_the_job_and_for_each_sub_model(capsys, tmp_path):
    path = configs.write(tmp_path, "vit:2 gpt:2,tp2")
    line = f"4 --dist-train --dist-train-config {path}"
    said = plan(capsys, f"{line} --num-layers-per-virtual-pipeline-stage 1 --async-save")
    assert "2 rules are broken" in said and "sub-model '" not in said
    assert "support --num-layers-per-virtual" in said and "support --async-save" in said
    said = plan(capsys, f"{line} --tp-2d --tp-x 2 --sequence-parallel")
    assert "sub-model 'gpt': --tp-2d does not support --sequence-parallel" in said
    assert "needs --dist-train" in plan(capsys, f"4 --dist-train-config {path}")


def test_plan_notes_what_depends_on_the_device_or_the_release(capsys):
    assert plan(capsys, "4 --json --zero-stage 1", 0)["notes"] == []
    (note,) = plan(capsys, "4 --json --fp8-format hybrid", 0)["notes"]
    assert "on an NPU" in note and "--fp8-format hybrid needs" in note
    (note,) = plan(capsys, "4 --json --zero-stage 2", 0)["notes"]
    assert "before megatron-core 0.16" in note


def test_plan_shows_the_replicas_of_high_availability(capsys):
    groups = plan(capsys, "4 --json --zero-stage 1 --enable-high-availability", 0)["groups"]
    assert groups["intra_dp_cp"] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "flags",
    [
        "--ckpt-step $STEP --eval-micro-batch-size=${SIZE}",
        "--use-checkpoint-args --use-fused-rmsnorm --use-fused-swiglu",
        "--enable-high-availability --save x --load x --te-rng-tracker",
    ],
)
def test_plan_refuses_nothing_that_it_cannot_know(capsys, flags):
    assert main(["plan", "--world-size", "2", *flags.split()]) == 0, capsys.readouterr().err


def ask_from_a_program():
    from megatron.core.transformer import TransformerConfig

    from mindspeed_ext.megatron_adaptor import repatch

    with pytest.raises(ConfigError, match=r"(?s)2 rules.*--enable-cuda-graph.*--tp-x 2 needs"):
        repatch({"enable_cuda_graph": True, "tp_x": 2})
    repatch({"async_save": True, "num_query_groups": 8, "group_query_attention": False})
    repatch({"use_nd_matmul": True, TP: "2"})
    with pytest.raises(ConfigError, match=r"(?s)2 rules.*--multi-latent.*support num_moe_experts"):
        TransformerConfig(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=2,
            num_moe_experts=2,
            multi_latent_attention=True,
        )


@pytest.mark.lane
def test_repatch_and_a_programs_own_config_ask_it():
    run_ranks(ask_from_a_program, 1)
