"""Loading and saving either succeed, or fail on every rank and harm nothing."""

from mindspeed_ext import hf  # isort: split

import json
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.transformer import TransformerConfig

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import architecture, parts
from mindspeed_ext.patches.chunks import gpt_chunks
from tests.hf import models
from tests.ranks import run_ranks

LATE = "model.layers.3.mlp.down_proj.weight"  # on the second stage only
DAMAGE = {
    "missing": f"lacks {LATE} .on rank 1",
    "misshapen": f"{LATE} has shape",
    "integers": "quantized",
    "truncated": "cannot read model.safetensors",
    "pickled": "pickled weights are never read",
    "escaping": "outside the folder",
    "regrouped": "num_query_groups is 4, not 2",
    "untied": "would discard lm_head",
    "own_head": "would discard lm_head",
    "surplus": "the model lacks 1 of its tensors, such as score.weight",
}


def damage(root):
    from safetensors.torch import save_file

    good = models.tensors(root / "model")
    doubled = {name: 2 * tensor for name, tensor in good.items()}  # a partial load would show
    for name in DAMAGE:
        shutil.copytree(root / "model", root / name)
    late = doubled.pop(LATE)
    for name, extra in {
        "missing": {},
        "misshapen": {LATE: late.repeat(2, 1)},
        "integers": {LATE: late.char()},
        "own_head": {LATE: late, "lm_head.weight": good["model.embed_tokens.weight"]},
        "surplus": {LATE: late, "score.weight": late.clone()},
    }.items():
        save_file(doubled | extra, root / name / "model.safetensors")
    file = root / "truncated" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    (root / "pickled" / "model.safetensors").unlink()
    torch.save(good, root / "pickled" / "pytorch_model.bin")
    (root / "escaping" / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(good, "../model/model.safetensors")}
    (root / "escaping" / "model.safetensors.index.json").write_text(json.dumps(index))
    models.config("llama", num_key_value_heads=2).save_pretrained(root / "regrouped")
    models.config("llama", tie_word_embeddings=False).save_pretrained(root / "untied")


def fail_to_save(model, root):
    rank = torch.distributed.get_rank()
    for taken in (root / "model", root / "model" / "config.json"):
        with pytest.raises(ConfigError, match="not an empty folder"):
            hf.save_pretrained(model, taken)
    with pytest.raises(ConfigError, match="must name one folder"):
        hf.save_pretrained(model, root / f"apart{rank}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank == 1:  # as when its disk fills
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(ConfigError, match=r"too large.*on rank 1"):
            hf.save_pretrained(model, root / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fail_then_save(root):
    early = hf.transformer_config(root / "model", "fp32")
    with pytest.raises(ConfigError, match="needs initialize_model_parallel"):
        hf.build_model(early)
    models.make_groups(pipeline_model=2)
    with pytest.raises(ConfigError, match="pipeline_model_parallel_size is 1, but"):
        hf.build_model(early)
    model = hf.build_model(hf.transformer_config(root / "model", "fp32"), root / "model")
    for name, message in DAMAGE.items():
        with pytest.raises(ConfigError, match=message):
            hf.load_weights(model, root / name)
    fail_to_save(model, root)
    hf.save_pretrained(model, root / "empty", dtype="bf16")


def test_failures_reach_every_rank_and_lose_nothing(tmp_path):
    models.write("llama", tmp_path / "model")
    models.write_tokenizer(tmp_path / "model")
    damage(tmp_path)
    (tmp_path / "empty").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    run_ranks(fail_then_save, 2, tmp_path)
    kept = (path for path in tmp_path.rglob("*") if path.parent.name != "empty")
    assert {path: path.is_file() and path.read_bytes() for path in kept} == before
    halved = {name: value.bfloat16() for name, value in models.tensors(tmp_path / "model").items()}
    torch.testing.assert_close(models.tensors(tmp_path / "empty"), halved, rtol=0, atol=0)
    assert hf.load_tokenizer(tmp_path / "empty").eos_token_id == 12
    assert (tmp_path / "empty" / "generation_config.json").is_file()
    assert len({path.stat().st_mode for path in (tmp_path / "empty").iterdir()}) == 1


def through_a_model_of_ones_own(root):
    """As a training script builds it: a plain config, no tying, and generous padding."""
    models.make_groups(tensor_model=2)
    hf.build_model(hf.transformer_config(root / "llama", "fp32"))  # seeds Megatron's generators
    fields = architecture.fields(models.config("llama"))
    config = TransformerConfig(**fields, tensor_model_parallel_size=2)
    (model,) = gpt_chunks(
        config, vocab_size=256, max_sequence_length=64, position_embedding_type="rope"
    )
    hf.load_weights(model, root / "llama")
    with pytest.raises(ConfigError, match="pass config="):
        hf.export_weights(model)
    with pytest.raises(ConfigError, match="RoPE is not"):
        hf.export_weights(model, config=root / "llama")
    true = hf.load_config(root / "llama", rope_theta=10000.0, rope_scaling=None)
    hf.save_pretrained(model, root / "own", config=true, tokenizer=root / "words")
    for name in ("mixtral", "qwen3_moe"):
        experts = hf.build_model(hf.transformer_config(root / name, "bf16"), root / name)
        assert {p.dtype for p in experts[0].parameters()} == {torch.bfloat16}
        assert models.logits(experts, models.text()).isfinite().all()
        hf.save_pretrained(experts, root / f"{name}.saved")


def test_other_models_and_file_formats(tmp_path):
    from safetensors.torch import save_file

    models.write("llama", tmp_path / "llama")
    models.write_tokenizer(tmp_path / "words")
    expected = {}
    for name in ("mixtral", "qwen3_moe"):
        model = models.write(name, tmp_path / name)
        expected[name] = {k: v.bfloat16() for k, v in models.tensors(tmp_path / name).items()}
        # Under transformers 5, this holds all of a layer's experts in one tensor.
        save_file(model.state_dict(), tmp_path / name / "model.safetensors")
    run_ranks(through_a_model_of_ones_own, 2, tmp_path)
    expected["own"] = models.tensors(tmp_path / "llama")
    expected["own"]["lm_head.weight"] = expected["own"]["model.embed_tokens.weight"]
    assert not models.read(tmp_path / "own").config.tie_word_embeddings
    assert hf.load_tokenizer(tmp_path / "own").eos_token_id == 12
    for name, wanted in expected.items():
        saved = models.tensors(tmp_path / (name if name == "own" else f"{name}.saved"))
        torch.testing.assert_close(saved, wanted, rtol=0, atol=0)


def with_both_matrices(root):
    models.make_groups(tensor_model=2)
    found = {}
    for name in ("same", "own"):
        config = hf.transformer_config(root / name, "fp32")
        model = hf.build_model(config, root / name)
        found[name] = (
            config.share_embeddings_and_output_weights,
            models.logits(model, models.text()),
        )
    hf.save_pretrained(model, root / "saved")
    return found


def test_a_head_that_differs_is_kept_though_the_config_ties_it(tmp_path):
    from safetensors.torch import save_file

    expected = {}
    for name, change in (("same", 0), ("own", 1)):
        model = models.write("llama", tmp_path / name)
        head = model.lm_head.weight.detach().clone()
        head[-1] += change
        tensors = models.tensors(tmp_path / name) | {"lm_head.weight": head}
        save_file(tensors, tmp_path / name / "model.safetensors", {"format": "pt"})
        model.lm_head.weight = torch.nn.Parameter(head)
        expected[name] = model(models.text()[:, :-1]).logits
    for name, (is_tied, logits) in run_ranks(with_both_matrices, 2, tmp_path)[0].items():
        assert is_tied == (name == "same")
        torch.testing.assert_close(
            logits[..., : models.VOCABULARY], expected[name], atol=1e-4, rtol=0
        )
    assert torch.equal(models.read(tmp_path / "saved").lm_head.weight, head)


def test_a_model_of_expert_layers_alone_has_the_training_loops_checkpoint_keys():
    """Megatron numbers the layers in its keys whenever this is a list."""
    assert (
        architecture.fields(models.config("qwen3_moe", decoder_sparse_step=1))["moe_layer_freq"]
        == 1
    )


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 4), st.data())
def test_any_cut_of_fused_attention_rows_finds_its_own(groups, per_group, head, data):
    sizes = {"q": per_group * head, "k": head, "v": head}
    theirs = {kind: torch.randn(groups * size, 2) for kind, size in sizes.items()}
    fused = torch.cat([t.view(groups, -1, 2) for t in theirs.values()], dim=1).view(-1, 2)
    cuts = data.draw(st.sampled_from([n for n in range(1, 13) if len(fused) % n == 0]))
    config = SimpleNamespace(
        num_query_groups=groups, num_attention_heads=groups * per_group, kv_channels=head
    )
    key, filled = "decoder.layers.0.self_attention.linear_qkv.weight", torch.zeros_like(fused)
    for rank, rows in enumerate(filled.chunk(cuts)):
        shard = ShardedTensor.from_rank_offsets(key, rows, (0, rank, cuts))
        for part in parts.of_shard(shard, config, SimpleNamespace(model_type="llama")):
            part.write(theirs[part.box.name.split(".")[-2][0]][part.box.slices])
    assert torch.equal(filled, fused)
