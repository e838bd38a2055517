"""Every architecture gives transformers' results under each layout, and comes back unchanged."""

from mindspeed_ext import hf  # isort: split

import pytest
import torch
from megatron.core.transformer import TransformerConfig

from tests.hf import models
from tests.ranks import run_ranks

DENSE = ["llama", "llama-biases", "qwen2", "qwen3"]
if hasattr(TransformerConfig, "window_attn_skip_freq"):
    DENSE.append("qwen3-some_windows")
VARIED = ["llama", "llama-biases", DENSE[-1], "qwen2_moe"]
ULYSSES = {"context_parallel_algo": "ulysses_cp_algo"}
ENGINE = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}


def round_trip(root, cases):
    results = []
    for number, (sizes, names) in enumerate(cases):
        sizes = dict(sizes)
        flags, overrides = sizes.pop("flags", {}), sizes.pop("overrides", {})
        models.make_groups(flags, **sizes)
        for name in names:
            config = hf.transformer_config(root / name, "fp32", **overrides)
            model = hf.build_model(config, root / name)
            with torch.no_grad():
                losses = models.run(model, models.text(), labelled=True)
            hf.save_pretrained(model, root / f"{name}.{number}", max_shard_size=40_000)
            streamed, stored = dict(hf.export_weights(model)), models.tensors(root / name)
            torch.testing.assert_close(streamed, stored, rtol=0, atol=0)
            results.append((name, number, models.logits(model, models.text()), losses))
    return results


def check(root, world_size, cases):
    rows, expected = models.text(), {}
    for name in {name for _, names in cases for name in names}:
        with torch.no_grad():
            expected[name] = models.write(name, root / name, max_shard_size="60KB")(rows[:, :-1])
    for name, number, logits, losses in run_ranks(round_trip, world_size, root, cases)[-1]:
        close = {"atol": 1e-4, "rtol": 0, "msg": lambda text, at=(name, number): f"{at}: {text}"}
        wanted, saved = expected[name].logits, root / f"{name}.{number}"
        torch.testing.assert_close(logits[..., : models.VOCABULARY], wanted, **close)
        torch.testing.assert_close(losses, models.token_losses(wanted, rows), **close)
        torch.testing.assert_close(models.read(saved)(rows[:, :-1]).logits, wanted, **close)
        given = models.tensors(root / name)
        torch.testing.assert_close(models.tensors(saved), given, rtol=0, atol=0)


@pytest.mark.lane
def test_every_architecture_on_two_ranks(tmp_path):
    cases = [
        ({"tensor_model": 2}, [*DENSE, "qwen2_moe"]),
        ({"pipeline_model": 2, "virtual_pipeline_model": 2}, ["llama", "qwen3_moe"]),
        ({"tensor_model": 2, "expert_model": 2, "expert_tensor": 1}, ["mixtral"]),
    ]
    check(tmp_path, 2, cases)


@pytest.mark.slow
@pytest.mark.long
def test_combined_layouts(tmp_path):
    cases = [
        ({"tensor_model": 2, "pipeline_model": 2, "virtual_pipeline_model": 2}, VARIED),
        ({"tensor_model": 4}, ["llama", "qwen2"]),
        ({"tensor_model": 2, "context": 2, "expert_model": 2}, ["qwen2", "qwen3_moe"]),
        ({"pipeline_model": 2, "context": 2, "flags": ULYSSES}, ["llama", DENSE[-1]]),
        ({"tensor_model": 2, "expert_model": 2, "expert_tensor": 2}, ["mixtral"]),
        ({"tensor_model": 2, "expert_model": 1, "expert_tensor": 1}, ["qwen2_moe"]),
        ({"tensor_model": 1, "expert_model": 2, "expert_tensor": 2}, ["qwen2_moe"]),
        ({"tensor_model": 4, "expert_model": 2, "expert_tensor": 2}, ["qwen3_moe"]),
    ]
    check(tmp_path, 4, cases)


@pytest.mark.slow
@pytest.mark.long
def test_other_layers(tmp_path):
    cases = [
        ({"pipeline_model": 2, "expert_model": 2}, ["qwen3"]),
        ({"tensor_model": 2, "overrides": ENGINE}, ["qwen3", "qwen2_moe"]),
        ({"tensor_model": 2, "flags": {"optimization_level": 0}}, ["qwen2"]),
        ({"tensor_model": 4, "flags": {"tp_2d": True, "tp_x": 2, "tp_y": 2}}, ["qwen2", "qwen3"]),
    ]
    check(tmp_path, 4, cases)
