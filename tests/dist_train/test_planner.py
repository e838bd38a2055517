"""The simulator against known answers, and `plan --auto`."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from mindspeed_ext.cli import main, plan
from mindspeed_ext.dist_train import config_file
from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.dist_train.costs import Cost, Machine
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.plan.auto import stages
from mindspeed_ext.plan.auto.prediction import Problem, predict, schedule_of
from mindspeed_ext.plan.auto.search import search
from tests.cli.test_plan_html import in_browser
from tests.dist_train import configs

SAMPLE = Path(__file__).parents[2] / "configs" / "plan-auto.yaml"
JOB = "--device-memory 64 --global-batch-size 32 --bf16 --use-distributed-optimizer"
FREE_LINKS = Machine(node_bandwidth=1e30, network_bandwidth=1e30, latency=0)


def measured(forward_ms, **more):
    cost = {"forward_ms": forward_ms, "parameters": 0, "activation_mb": 4} | more
    return {"cost": cost, "args": {"num_layers": 4}}


def posed(folder, words, samples, vit, gpt, **fields):
    config = config_file.read(configs.write(folder, words, vit=vit, gpt=gpt))
    free = {model.name: frozenset() for model in config.models}
    return Problem(config, free, configs.world_size(words), samples, FREE_LINKS, **fields)


def predicted(problem):
    return predict(problem, schedule_of(problem, problem.config, 1))


@pytest.mark.parametrize(
    ("words", "vit_ms", "seconds", "megabytes"),
    [
        ("vit:1 gpt:4,pp4", 1000, 3 * (8 + 4), [20, 4, 3, 2, 1]),  # 1F1B of five equal stages
        ("vit:gpt,ahead2 gpt:4,pp4", 500, 3 * (8 + 3) + 2 * 1.5, [12, 11, 10, 9]),
        ("vit:gpt gpt:4", 500, 2 * (12 + 1.5), [8] * 4),
        ("vit:1,frozen gpt:4,pp4", 1000, 3 * (8 + 3), [1, 4, 3, 2, 1]),  # hidden by running ahead
    ],
)
def test_even_work_takes_what_the_formulas_say(tmp_path, words, vit_ms, seconds, megabytes):
    found = predicted(posed(tmp_path, words, 8, measured(vit_ms), measured(4000)))
    assert found.step_time == pytest.approx(seconds)
    assert [size / 2**20 for size in found.memory] == pytest.approx(megabytes)


def test_running_ahead_and_balance_each_absorb_skew(tmp_path):
    vit = measured(1000, units=[0] * 6 + [1, 15])

    def seconds(ahead, balanced):
        words = f"vit:1,frozen,ahead{ahead} gpt:1"
        return predicted(
            posed(tmp_path, words, 64, vit, measured(1000), balanced=balanced)
        ).step_time

    assert seconds(1, False) > 1.15 * seconds(8, False) > 1.15 * seconds(8, True)
    assert seconds(8, True) == pytest.approx(64 * 3, rel=0.02)


def test_a_known_shape_has_its_parameters_and_work():
    gpt = config_file.read_entries(str(SAMPLE))[1]
    cost = Cost.of(SubModel(world_size=1, **gpt), Machine(flops=1))
    assert cost.parameters == 32 * (4 * 4096**2 + 3 * 4096 * 11008) + 2 * 32000 * 4096
    assert cost.forward + cost.backward == pytest.approx(6 * 7.14e9 * 4096, rel=0.01)


def test_any_number_of_layers_is_split_as_megatron_can():
    for layers in range(1, 40):
        cost = replace(Cost(*[1] * 8, layers=layers), head=0.05)
        for pp in range(1, layers + 1):
            if (args := stages.split(cost, pp)) is not None:
                model = SubModel("m", pp, pipeline_model_parallel_size=pp, args=args)
                counts = stages.layers_by_stage(model, layers)
                assert (sum(counts), len(counts), min(counts) > 0) == (layers, pp, True)
            else:
                assert layers % pp


def test_the_search_beats_placements_chosen_by_hand(tmp_path):
    vit = measured(300, units=random.Random(0).choices([0, 1, 2, 8], k=16))
    by_hand = ["vit:gpt gpt:6", "vit:2,span2 gpt:4", "vit:gpt,ahead4 gpt:6,pp2", "vit:2 gpt:4,pp2"]
    problems = [posed(tmp_path, words, 96, vit, measured(1000)) for words in by_hand]
    best = search(problems[0]).best
    assert best.step_time <= 1.001 * min(predicted(problem).step_time for problem in problems)
    assert problems[0].ideal <= best.step_time < 1.05 * problems[0].ideal


def test_tight_memory_moves_a_sub_model_to_its_own_ranks(tmp_path):
    large = {"cost": {"forward_ms": 10, "parameters": 2e9}}  # 36 GB, and it cannot be divided
    problem = posed(tmp_path, "vit:2 gpt:2", 8, large, large)
    unsharded = replace(FREE_LINKS, sharded_optimizer=False)
    assert not search(replace(problem, machine=unsharded)).best.config.models[0].shares
    with pytest.raises(ConfigError, match="fits into 30 GB"):
        search(replace(problem, machine=replace(unsharded, memory=30 * 2**30)))


def auto(capsys, path, flags):
    assert plan.main(["--auto", str(path), *JOB.split(), "--json", *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_written_config_is_the_one_predicted(tmp_path, capsys):
    out = tmp_path / "out.yaml"
    found = auto(capsys, SAMPLE, f"--world-size 8 --write-config {out}")
    numbers = found["prediction"]
    assert numbers["ideal_seconds"] < numbers["step_seconds"] < 1.3 * numbers["ideal_seconds"]
    assert 0 < numbers["idle"] < 0.2 and numbers["memory_gb"] <= 64
    plan.main(
        f"--world-size 8 --dist-train --dist-train-config {out} --micro-batch-size 1 --json".split()
    )
    groups = [
        {n: m["groups"] for n, m in each["sub_models"].items()}
        for each in (found, json.loads(capsys.readouterr().out))
    ]
    assert groups[0] == groups[1]


def test_what_the_file_sets_is_kept_among_several_encoders(tmp_path, capsys):
    path = tmp_path / "in.yaml"
    audio = "  - {name: audio, world_size: 2, forward_only: true,\n"
    audio += "     cost: {forward_ms: 9, parameters: 6e8}}\n"
    last = "  - name: gpt\n"
    pinned = "    inputs: [vit, audio]\n    tensor_model_parallel_size: 4\n"
    text = SAMPLE.read_text().replace(last, audio + last + pinned)
    path.write_text(
        text.replace("swiglu: true", "swiglu: true, num_experts: 4, moe_ffn_hidden_size: 4096")
    )
    vit, audio, gpt = auto(capsys, path, "--world-size 18")["config"]["model_config"]
    assert (audio["world_size"], gpt["tensor_model_parallel_size"]) == (2, 4)
    assert vit.get("world_size", 0) + gpt["world_size"] == 16


def test_the_page_draws_the_simulated_step(tmp_path):
    page = tmp_path / "plan.html"
    assert (
        main(["plan", "--auto", str(SAMPLE), "--world-size=8", *JOB.split(), "--html", str(page)])
        == 0
    )
    lanes = in_browser(
        page,
        """return all(".lane").map(lane => [...lane.children].map(bar =>
            [bar.title, parseFloat(bar.style.left), parseFloat(bar.style.width)]));""",
    )
    assert len(lanes) == 8
    for bars in lanes:
        assert {"vit forward", "gpt backward"} <= {title.split(",")[0] for title, *_ in bars}
        ends = [0, *(left + width for _, left, width in bars)]
        assert all(bar[1] >= end - 0.01 for bar, end in zip(bars, ends, strict=False))
    assert max(left + width for bars in lanes for _, left, width in bars) == pytest.approx(
        100, abs=0.1
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device-memory 1", "fits into 1 GB"),
        ("--device-memory nan", "--device-memory must be a number of GB above 0"),
        ("--device-tflops 0", "--device-tflops must be"),
        ("--global-batch-size 0", "--global-batch-size of 1 to 16384"),
        ("--world-size 20000", "--world-size of 1 to 16384"),
        ("--world-size 509", "no placement uses exactly 509 devices"),
        ("--micro-batch-size 0", "must be at least 1"),
        (f"--write-config {SAMPLE}", "is the file that --auto reads"),
        (f"--auto {SAMPLE.with_name('dist-train.yaml')}", "'vit': its cost needs num_layers"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        plan.main(["--auto", str(SAMPLE), "--world-size=8", *JOB.split(), *flags.split()])


def test_notes_name_degrees_that_are_passed_over_and_biases_that_tp_forbids(tmp_path, capsys):
    (path := tmp_path / "moe.yaml").write_text(
        "model_config: [{name: gpt, tensor_model_parallel_size: 2, args: {num_experts: 2}}]"
    )
    line = "--world-size 2 --num-layers 2 --hidden-size 64 --seq-length 64"
    notes = str(auto(capsys, path, f"{line} --context-parallel-size 2")["notes"])
    assert "passes over --context-parallel-size" in notes and "--disable-bias-linear" in notes
    notes = str(auto(capsys, path, f"{line} --disable-bias-linear")["notes"])
    assert "passes over" not in notes and "bias" not in notes


def test_its_flags_need_auto():
    with pytest.raises(ConfigError, match="--device-memory needs --auto"):
        plan.main(["--world-size=8", "--device-memory=64"])
