"""Fine-tuning on Megatron follows transformers' own, and the result goes back to it."""

from mindspeed_ext import hf  # isort: split

import pytest
import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from tests.hf import models
from tests.ranks import run_ranks

SMOL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
TEXT = "The keeper of the lighthouse counted ships each night, and wrote their names in a book."


def fine_tune(source, target, rows, sizes, update, ddp, overrides, flags):
    models.make_groups(flags, **sizes)
    config = hf.transformer_config(
        source, "fp32", finalize_model_grads_func=finalize_model_grads, **overrides
    )
    chunks = hf.build_model(config, source)
    logits = models.logits(chunks, rows)
    buffers = DistributedDataParallelConfig(**ddp)
    wrapper = DistributedDataParallel
    if flags.get("zero_stage") == 2:
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        wrapper = FullyShardedDataParallel
    model = [wrapper(config, buffers, chunk) for chunk in chunks]
    if buffers.overlap_grad_reduce:
        config.no_sync_func = model[0].no_sync
    settings = OptimizerConfig(weight_decay=0.0, **update)
    optimizer, losses = get_megatron_optimizer(settings, model), []
    for _ in range(STEPS):
        model[0].zero_grad_buffer()
        optimizer.zero_grad()
        losses.append(models.run(model, rows, labelled=True, forward_only=False))
        optimizer.step()
        if flags or ddp:  # as for a rollout; it must not disturb the training
            assert "model.norm.weight" in dict(hf.export_weights(model))
    if ddp:
        with pytest.raises(ConfigError, match="pass the wrapped model"):
            hf.save_pretrained(chunks, target)
    hf.save_pretrained(model, target)
    return logits, [loss.mean().item() for loss in losses if loss is not None]


def fine_tune_each(cases):
    return [fine_tune(*case) for case in cases]


def test_tiny_models_train_as_in_transformers(tmp_path):
    """With Megatron's default clipping, which needs each shard counted once in the norm."""
    rows, adam = models.text(), {"lr": 1e-3, "adam_eps": 1e-4}
    sharded = {"use_distributed_optimizer": True}
    late = {"overlap_grad_reduce": True, "overlap_param_gather": True, **sharded}
    cases = {
        "qwen3": ({"tensor_model": 2}, adam, {}, {"gradient_checkpointing": True}, {}),
        "qwen2_moe": ({"tensor_model": 2}, adam, {}, {}, {}),
        "mixtral": ({"context": 2}, adam, {}, {}, {}),
        # These have their latest update still on other ranks when they are saved.
        "llama": ({}, adam | sharded, late, {}, {}),
    }
    if release.at_least("0.16"):
        cases["qwen2"] = ({}, adam | sharded, sharded, {}, {"zero_stage": 2})
    oracles = {name: models.write(name, tmp_path / name) for name in cases}
    calls = [(tmp_path / n, tmp_path / f"{n}.tuned", rows, *case) for n, case in cases.items()]
    results = run_ranks(fine_tune_each, 2, calls)[-1]
    for (name, oracle), (_, losses) in zip(oracles.items(), results, strict=True):
        optimizer = torch.optim.Adam(oracle.parameters(), lr=1e-3, eps=1e-4)
        assert losses == pytest.approx(
            models.fine_tune(oracle, [rows] * STEPS, optimizer, clip=1.0), abs=1e-4
        )
        tuned = models.read(tmp_path / f"{name}.tuned").state_dict()
        torch.testing.assert_close(tuned, oracle.state_dict(), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def smol():
    rows = torch.tensor([hf.load_tokenizer(SMOL)(TEXT)["input_ids"]])
    oracle = models.read(SMOL)
    before = oracle(rows[:, :-1]).logits.detach()
    optimizer = torch.optim.SGD(oracle.parameters(), lr=1e-3)
    return rows, before, models.fine_tune(oracle, [rows] * STEPS, optimizer), oracle.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "size"), [("tensor_model", 3), ("pipeline_model", 2)])
def test_smollm2(tmp_path, smol, axis, size):
    rows, expected_logits, expected_losses, expected_weights = smol
    update = {"optimizer": "sgd", "lr": 1e-3, "sgd_momentum": 0.0, "clip_grad": 0.0}
    case = SMOL, tmp_path / "tuned", rows, {axis: size}, update, {}, {}, {}
    logits, losses = run_ranks(fine_tune, size, *case)[-1]
    print("largest error", (logits - expected_logits).abs().max(), "losses", losses)
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)
    assert losses == pytest.approx(expected_losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.1
    tuned = models.read(tmp_path / "tuned").state_dict()
    torch.testing.assert_close(tuned, expected_weights, atol=1e-6, rtol=1e-6)
    assert hf.load_tokenizer(tmp_path / "tuned").chat_template
