from mindspeed_ext import megatron_adaptor, worker  # isort: split

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from megatron.core import parallel_state

from mindspeed_ext.errors import ConfigError
from tests.hf import models
from tests.ranks import run_ranks

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray_workers.py"
SUB_MODELS = """
model_config:
  - {name: vit, world_size: 1}
  - {name: gpt, world_size: 2, tensor_model_parallel_size: 2}
  - {name: head, world_size: 1}
"""


def report():
    one = worker.MegatronWorker()
    return one.get_megatron_global_info(), one.get_megatron_rank_info()


def report_layouts():
    for ask in (worker.global_info, worker.rank_info):
        with pytest.raises(ConfigError, match="needs initialize_model_parallel"):
            ask()
    models.make_groups(tensor_model=2, expert_model=4, expert_tensor=1)
    first = report()
    models.make_groups(context=2, pipeline_model=2)
    return first, report()


@pytest.mark.lane
def test_each_rank_reports_its_place():
    for rank, (first, second) in enumerate(run_ranks(report_layouts, 4)):
        low, high = rank % 2, rank // 2
        assert first == (worker.GlobalInfo(2, 2, 1, 1, 4), worker.RankInfo(low, high, 0, 0, rank))
        assert second == (worker.GlobalInfo(1, 1, 2, 2, 1), worker.RankInfo(0, 0, high, low, 0))
    for info in first:
        with pytest.raises(dataclasses.FrozenInstanceError):
            info.sub_model = "other"


def report_sub_model(root):
    from mindspeed_ext import hf

    megatron_adaptor.configure(dist_train=True, dist_train_config=str(root / "job.yaml"))
    parallel_state.initialize_model_parallel()
    if worker.rank_info().sub_model == "gpt":  # the others take no part
        model = hf.build_model(hf.transformer_config(root / "model", "fp32"), root / "model")
        hf.save_pretrained(model, root / "saved")
    return report()


def test_sub_models_report_and_save_on_their_own(tmp_path):
    (tmp_path / "job.yaml").write_text(SUB_MODELS)
    models.write("llama", tmp_path / "model")
    reports = run_ranks(report_sub_model, 4, tmp_path)
    places = [(at.sub_model, sizes.tp_size, at.tp_rank, sizes.dp_size) for sizes, at in reports]
    assert places == [("vit", 1, 0, 1), ("gpt", 2, 0, 1), ("gpt", 2, 1, 1), ("head", 1, 0, 1)]
    saved, given = (models.tensors(tmp_path / name) for name in ("saved", "model"))
    torch.testing.assert_close(saved, given, rtol=0, atol=0)


def test_a_worker_sets_up_its_configs(tmp_path):
    models.config("llama").save_pretrained(tmp_path / "model")
    models.write_tokenizer(tmp_path / "words")
    one = worker.MegatronWorker()
    with pytest.raises(ConfigError, match="holds no tokenizer"):
        one.init_configs(tmp_path / "model", "bf16")
    with pytest.raises(ConfigError, match="has no layers"):
        one.init_configs(
            tmp_path / "model",
            "bf16",
            tokenizer=tmp_path / "words",
            override_transformer_config={"layers": 1},
        )
    assert not vars(one)
    one.init_configs(
        tmp_path / "model",
        torch.bfloat16,
        tokenizer=tmp_path / "words",
        override_model_config={"attention_dropout": 0.25, "pad_token_id": 5},
        override_transformer_config={"gradient_checkpointing": True, "num_layers": 2},
    )
    assert one.tokenizer.eos_token_id == one.hf_config.eos_token_id == 12
    assert (one.tf_config.pad_token_id, one.tf_config.attention_dropout) == (5, 0.25)
    assert (one.hf_config.num_hidden_layers, one.tf_config.recompute_granularity) == (2, "full")
    assert one.tf_config.bf16 and one.share_embeddings_and_output_weights


def test_the_extras_are_imported_only_when_used():
    program = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "ray", "safetensors", "huggingface_hub"]))
from mindspeed_ext import hf, worker
hf.transformer_config(".", "fp32")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("this needs transformers: pip install transformers safetensors\n")


@pytest.mark.slow
def test_ray_actors_train_as_transformers_does(tmp_path):
    oracle = models.write("llama", tmp_path / "model")
    models.write_tokenizer(tmp_path / "model")
    seeded = torch.Generator().manual_seed(2)
    batches = torch.randint(models.VOCABULARY, (3, 4, 33), generator=seeded)
    (tmp_path / "text").write_text(" ".join(f"w{n:02}" for n in batches.flatten().tolist()))
    done = subprocess.run(
        [sys.executable, EXAMPLE, "model", "text", "--steps=3", "--lr=1e-3", "--save=saved"],
        cwd=tmp_path,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "GlobalInfo(tp_size=2, dp_size=2," in done.stdout
    optimizer = torch.optim.Adam(oracle.parameters(), lr=1e-3, eps=1e-4)
    expected = models.fine_tune(oracle, batches, optimizer, clip=1.0)
    losses = [float(loss) for loss in re.findall(r"step \d: loss (\S+)", done.stdout)]
    assert losses == pytest.approx(expected, abs=1e-4)
    trained = models.read(tmp_path / "saved").state_dict()
    torch.testing.assert_close(trained, oracle.state_dict(), atol=1e-5, rtol=0)
