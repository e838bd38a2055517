"""Config files, and `plan`."""

import json
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from mindspeed_ext.cli import plan
from mindspeed_ext.dist_train import config_file, flags
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.errors import ConfigError
from tests.dist_train import configs

SAMPLES = Path(__file__).parents[2] / "configs"
TWO_ENCODERS = ["--dist-train", f"--dist-train-config={SAMPLES}/dist-train-two-encoders.yaml"]


@pytest.mark.parametrize(
    "retype",
    [
        str,
        lambda text: "\ufeff" + text.replace("  ", "\t").replace("\n", "\r\n"),
        lambda text: text.replace('"InternVL"', '"a//b" /* two\nlines */'),
        lambda text: text.replace(": 1\n", ": 1,\n"),
        lambda text: "/* a\theader */" + text.replace(": 1\n", ": 1// it's one\n"),
    ],
)
def test_mindspeed_mm_file_is_read_unchanged(tmp_path, retype):
    path = tmp_path / "model.json"
    path.write_bytes(retype((SAMPLES / "mm-model.json").read_text()).encode())
    config = flags.read(Namespace(dist_train=True, mm_model=path))
    vit, gpt = config.models
    assert (config.ranks(vit), config.ranks(gpt)) == (range(2), range(2, 10))
    assert (gpt.inputs, gpt.tensor_model_parallel_size, config.main) == (("vit",), 2, gpt)
    placement = Placement.of(config, 10, {})
    assert placement.side(placement.edges[0].target).ranks == (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{name: ../x, world_size: 1}", "name must be an identifier"),
        ("{name: é, world_size: 1}", "name must be an identifier"),
        ("{name: VIT, world_size: 1}", "name is taken"),
        ("{name: b}", "has no world_size"),
        ("{world_size: 3}", "name is missing"),
        ("{name: b, world_size: true}", "world_size must be a whole number"),
        ("{name: b, world_size: 3, cost: {units: [1, x]}}", "each item of units must be a number"),
        ("{name: b, world_size: 3, cost: {forward_ms: nan}}", "forward_ms must be a number"),
        ("{name: b, world_size: 3, args: {num_experts: 0}}", "num_experts must be a whole number"),
        ("{name: b, world_size: 3, args: {recompute_method: x}}", "'uniform' or 'block', not 'x'"),
        ("{name: b, shares: vit}", "'vit' is not a later sub-model with ranks of its own"),
        ("{name: b, shares: c, world_size: 1}\n- {name: c, world_size: 3}", "all 3 ranks of 'c'"),
        ("{name: b, world_size: 3, span: 3}", "neither main_dp nor the loss"),
        ("{name: b, world_size: 3, run_ahead: 2}", "run_ahead needs forward_only or shares"),
        ("{name: b, world_size: 3, cost: {units: [0]}}", "a number above 0"),
        ("{name: b, world_size: 3, cost: {forward_ms: .nan}}", "forward_ms must be a number"),
        ("{name: b, world_size: 0}", "world_size must be a whole number of at least 1, not '0'"),
        ("{name: b, world_size: 1.5}", "world_size must be a whole number"),
        ("{name: b, world_size: 1, world_size: 2}", "duplicate key"),
        ("{name: b, wrld_size: 1}", "the nearest valid name is 'world_size'"),
        ("{name: b, world_size: 1, main_dp: maybe}", "main_dp must be true or false"),
        ("{name: b, world_size: 1, main_dp: true}", "main_dp is already set on 'vit'"),
        ("{name: b, world_size: 1, model_index: 3}", "model_index is 3, but this is entry 1"),
        ("{name: b, world_size: 1, inputs: [b]}", "'b' is not an earlier sub-model"),
        ("{name: b, world_size: 1, inputs: [vit, vit]}", "listed twice"),
        ("{name: b, world_size: 1, forward_only: true}", "cut off the gradient"),
        ("{name: b, world_size: 1, args: {lr: 1}}", "unknown key 'lr'"),
        ("{name: b, world_size: 1, hccl: {tp: {hccl_buffer_size: 0}}}", "hccl_buffer_size"),
        ("{name: b, world_size: 1, hccl: {default_group: {}}}", "share default_group"),
        ("{name: b, virtual_pipeline_model_parallel_size: 2}", "virtual pipeline stages"),
        ("{name: b, world_size: 3, context_parallel_size: 2}", r"by TP 1 x CP 2 x PP 1 = 2"),
        ("{name: b, world_size: 3, expert_model_parallel_size: 2}", "x EP 2 x"),
    ],
)
def test_mistakes_name_the_file_the_line_and_the_key(tmp_path, entry, message):
    path = tmp_path / "bad.yaml"
    path.write_text(f"model_config:\n- {{name: vit, world_size: 1, main_dp: true}}\n- {entry}\n")
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}:3: .*{message}"):
        Placement.of(config_file.read(str(path)), 4, {})


def read_text(folder, text):
    (folder / "models.yaml").write_text(text)
    return config_file.read(str(folder / "models.yaml"))


def test_comment_marks_inside_yaml_comments_hide_nothing(tmp_path):
    text = """model_config:
    - name: gpt  # reads /* of data
      world_size: 2  // two, as on 'node0
      tensor_model_parallel_size: 2  # and logs to runs/*/
    """
    assert read_text(tmp_path, text).last.tensor_model_parallel_size == 2


@pytest.mark.parametrize("written", ["node0//tp", "'node0 // tp'", "a /* b */", '"//tp"'])
@pytest.mark.parametrize("form", ["model_config: [{}]", '{{"model_config": [{}]}}'])
def test_comment_marks_inside_yaml_values_are_kept(tmp_path, form, written):
    entry = f"{{name: gpt, world_size: 1, hccl: {{tp: {{group_name: {written}}}}}}}"
    config = read_text(tmp_path, form.format(entry))
    assert config.last.hccl["tp"]["group_name"] == written.strip("'\"")


@pytest.mark.parametrize("piece", [" /*", '\\"'])
def test_a_long_file_of_unclosed_marks_is_read(tmp_path, piece):
    text = f"model_config: [{{name: gpt, world_size: 1}}]  # {piece * 300_000}"
    assert read_text(tmp_path, text).last.name == "gpt"


def test_a_long_list_of_units_is_read_and_may_be_shared(tmp_path):
    units = [n % 7 for n in range(16_384)]
    text = f"""model_config:
    - {{name: vit, world_size: 1, cost: {{units: &images {units}}}}}
    - {{name: gpt, world_size: 1, cost: {{units: *images}}}}
    """
    assert [list(model.cost["units"]) for model in read_text(tmp_path, text).models] == [units] * 2


@pytest.mark.parametrize("text", ["", "{}", "model_config: []", "dist_config: {}", "[1]", "{"])
def test_a_file_without_sub_models_is_refused(tmp_path, text):
    (tmp_path / "empty").write_text(text)
    with pytest.raises(ConfigError, match="empty"):
        config_file.read(str(tmp_path / "empty"))


def test_a_sub_model_that_feeds_nothing_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="'b': no sub-model lists it"):
        config_file.read(configs.write(tmp_path, "a:1 b:1 c:1,<a"))


def test_flags_need_each_other():
    assert flags.read(Namespace(mm_model="not read")) is None
    with pytest.raises(ConfigError, match="needs --dist-train-config"):
        flags.read(Namespace(dist_train=True))


@pytest.mark.parametrize(
    ("words", "sizes"), [("a:3 b:2", [4, 6]), ("a:3,main b:2", [6, 9]), ("a:4,tp2 b:1", [3, 6])]
)
def test_micro_batch_size_refers_to_main_dp(tmp_path, words, sizes):
    config = config_file.read(configs.write(tmp_path, words))
    placement = Placement.of(config, 5, {})
    assert [cut.share for cut in Batches.of(placement, 6).cuts.values()] == sizes


def test_plan_shows_sub_models_and_boundaries(tmp_path, capsys):
    argv = ["--world-size=32", "--micro-batch-size=1", *TWO_ENCODERS]
    plan.main([*argv, "--html", str(tmp_path / "plan.html")])
    for shown in (capsys.readouterr().out, (tmp_path / "plan.html").read_text()):
        assert re.search("Sub-model audio: ranks 6,7;.*micro-batch size 3; forward_only", shown)
        assert "ranks 0-5 (DP 6, CP 1, TP 1) to ranks 8-19 (DP 6, CP 1, TP 2); gradients" in shown
    plan.main([*argv, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [edge["gradients"] for edge in found["boundaries"]] == [True, False]
    assert found["sub_models"]["gpt"]["groups"]["tp"][0] == [8, 9]
    assert found["sub_models"]["gpt"]["hccl"]["ep"]["hccl_buffer_size"] == 400
    assert "hccl_buffer_size" not in found["sub_models"]["vit"]["hccl"]["ep"]


def test_plan_imports_neither_torch_nor_megatron():
    code = "import sys; from mindspeed_ext.cli import plan; plan.main(sys.argv[1:]);"
    code += "assert not {'torch', 'megatron'} & sys.modules.keys()"
    command = [sys.executable, "-c", code, "--world-size=32", *TWO_ENCODERS]
    subprocess.run(command, check=True, capture_output=True)
