import json
import shlex
import subprocess
import sys

import pytest

from mindspeed_ext.cli import main

LAUNCH_LINE = """
    CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nnodes 2 --nproc_per_node=8 --master_addr localhost
    -m mindspeed_ext.run -- pretrain_gpt.py --tensor-model-parallel-size=2 --lr 1e-4
    --pipeline-model-parallel-size 2 --expert-model-parallel-size 4 --num-experts 8
    --seq-length 4096 --micro-batch-size 1 --hidden-size 4096 --bf16 --sequence-parallel
    --moe-token-dispatcher-type alltoall --hccl-group-buffer 'tp:64;exp:32' --hccl-op-mode=pp:2
    --tensor-model 4 --hccl-group 1 --expert-parallel --js --world 3 --save-interval 10
    --moe-layer-freq '[1]*3 + [0]' --wandb-exp-name "Tom's run" --split 90,10,0 --seed -1
"""


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)

    def plan(flags, *words, status=0):
        assert main(["plan", *shlex.split(flags), *map(str, words)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return plan


def test_json_of_a_pasted_launch_line(plan):
    found = plan(f"--world-size 16 --json {LAUNCH_LINE}")
    assert found["groups"]["tp"][:2] == [[0, 1], [2, 3]]
    assert found["groups"]["ep"] == [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 12, 14], [9, 11, 13, 15]]
    assert found["groups"]["default_group"] == [list(range(16))]
    assert found["groups"].keys() == found["hccl"].keys() == found["crosses_nodes"].keys()
    assert found["hccl"]["ep"] == {"group_name": "ep", "hccl_buffer_size": 32}
    assert found["hccl"]["pp"] == {"group_name": "pp", "hccl_op_expansion_mode": 2}
    assert found["crosses_nodes"]["pp"] and not found["crosses_nodes"]["ep"]
    others = "default_group dp dp_cp pp mp embd tp_cp ep_tp tp_ep_mp tp_ep_pp".split()  # noqa: SIM905
    assert {name for name, size in found["buffer_mb"].items() if size} == {"tp", "ep", *others}
    assert found["buffer_mb_per_rank"] == 2 * (64 + 32 + 200 * len(others))
    assert found["notes"] == ["Passed over, as not among our HCCL flags: --hccl-group."]


def test_a_launch_line_may_be_one_quoted_word(plan):
    continued = LAUNCH_LINE.strip().replace("\n", " \\\n")
    assert plan("--world-size 16 --json", continued) == plan(
        f"--world-size 16 --json {LAUNCH_LINE}"
    )


def test_comments_in_a_quoted_launch_line_are_not_read(plan):
    line = """
        --wandb-exp-name "run #1" --data-path a#b --tensor-model-parallel-size 2  # it's enough
        # --pipeline-model-parallel-size 2 \\
        # Note: --vocab-size might be inferred
        --context-parallel-size 2
    """
    assert "dense tp 2 x cp 2 x dp 2 x pp 1" in plan("--world-size 8", line)


def test_what_may_make_the_plan_differ_from_the_job_is_noted(plan):
    line = "torchrun --nproc_per_node 16 pretrain_gpt.py $GPT_ARGS ${MOE_ARGS[@]}"
    nodes, variables = plan("--world-size 32 --json", line)["notes"]
    assert "starts 16 ranks on a node, but this plan puts 8" in nodes
    assert variables.endswith("missing: $GPT_ARGS, ${MOE_ARGS[@]}.")
    assert plan("--world-size 2 --json --nproc-per-node 2")["notes"] == []


def test_the_encoder_length_is_the_sequence_length(plan):
    flags = "--world-size 4 --json --tensor-model-parallel-size 2 --hccl-group-buffer-adaptive"
    flags += " --micro-batch-size 1 --hidden-size 4096"
    assert plan(f"{flags} --encoder-seq-length 512") == plan(f"{flags} --seq-length 512")


def test_a_path_is_not_taken_for_a_launch_line(plan, tmp_path):
    plan("--world-size 2 --html", tmp_path / "with --bf16.html")
    assert [path.name for path in tmp_path.iterdir()] == ["with --bf16.html"]


def test_a_reader_may_stop_early():
    command = [sys.executable, "-m", "mindspeed_ext", "plan", "--world-size=16384", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_table_shows_ranks_crossing_options_and_memory(plan):
    flags = f"--world-size 16 --devices-per-node 4 {LAUNCH_LINE} --hccl-group-buffer-adaptive"
    text = plan(f"{flags} --expert-parallel-order ep-tp-dp-pp")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "ep 4 x 4 0-3 no 32 64" in rows
    assert "pp 8 x 2 0,8 yes 16 32" in rows
    assert "tp_dp 2 x 8 0-7 yes 1 -" in rows
    assert "pp: hccl_op_expansion_mode=2" in rows
    assert f"per rank: {plan(f'{flags} --json')['buffer_mb_per_rank']} MB" in text


def test_a_label_is_printed_as_text(plan, tmp_path):
    (tmp_path / "hccl.yaml").write_text("tp: {group_name: '[/red]:smile:'}")
    assert "group_name=[/red]:smile:" in plan(
        "--world-size 2 --hccl-config", tmp_path / "hccl.yaml"
    )


def test_megatrons_other_layout_flags(plan):
    found = plan(
        "--world-size 16 --json --pipeline-model-parallel-size 2 --use-tp-pp-dp-mapping "
        "--context-parallel-size 4 --hierarchical-context-parallel-sizes 2 2 "
        "--expert-model-parallel-size 4 --num-distributed-optimizer-instances 2"
    )["groups"]
    assert found["pp"][0] == [0, 4] and found["intra_dp_cp"][0] == [0, 1, 2, 3]
    assert [0, 1] in found["hcp"] and [0, 2] in found["hcp"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world-size 12 --tensor-model-parallel-size 8", "world size 8 or 16; TP 6 or 12"),
        ("--world-size 0", "world size must be"),
        ("--world-size 262145", "over the limit of 262144"),
        ("--world-size 8 --devices-per-node 0", "at least 1"),
        ("--world-size 8 --expert-model-parallel-size 4 --num-experts 6", "--num-experts 6 is not"),
        ("--world-size 8 --tensor-model-parallel-size 8 --num-attention-heads 12", "TP 6 or 12"),
        ("--world-size 8 --expert-parallel-order ep-xp", "must join axes"),
        ("--world-size 8 --hccl-op-mode tp", "expected group:value"),
        ("--world-size 8 --hccl-config absent.yaml", "absent.yaml: cannot read it"),
        ("--world-size 8 --nccl-communicator-config-path absent.yaml", "cannot read it"),
        ("--world-size 8 --hccl-group-buffer-adaptive --seq-length 8", "needs --micro-batch-size"),
        (
            f"--world-size 16 {LAUNCH_LINE} --hccl-group-buffer-adaptive --num-layers -1",
            "cannot be",
        ),
        ("--world-size 8 --tensor-parallel-num-weight-shards 2", "plan cannot show"),
        ("--world-size 8 --html absent/plan.html", "cannot write absent/plan.html"),
    ],
    ids=lambda text: text[-30:],
)
def test_mistakes_end_with_a_message(plan, flags, message):
    assert message in plan(flags, status=2)


def test_the_largest_world(plan):
    text = plan("--world-size 262144 --tensor-model-parallel-size 8")
    assert "0-262136 by 8" in text and len(text) < 3000


@pytest.mark.lane
def test_neither_torch_nor_megatron_is_imported(tmp_path):
    (tmp_path / "hccl.yaml").write_text("tp: {hccl_exec_timeout: 60}")
    flags = ["--hccl-config", tmp_path / "hccl.yaml", "--html", tmp_path / "plan.html"]
    command = [sys.executable, "-X", "importtime", "-m", "mindspeed_ext", "plan", "--world-size=8"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    packages = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert {"yaml", "jinja2", "rich"} <= packages
    assert not packages & {"torch", "torch_npu", "megatron", "numpy"}


@pytest.mark.parametrize(
    "naming",
    [
        "--hccl-config",
        "--nccl-communicator-config-path",
        "--dist-train --dist-train-config",
        "--dist-train --mm-model",
        "--auto",
        "--write-config",
        "torchrun",
    ],
)
def test_the_page_overwrites_no_other_file_of_the_line(plan, tmp_path, naming):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_text("tp:")
    link.hardlink_to(file)
    assert "write to another" in plan(f"--world-size 2 {naming}", file, "--html", link, status=2)
    assert file.read_text() == "tp:"
