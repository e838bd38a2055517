from mindspeed_ext import hf, settings  # isort: split

import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.transformer import TransformerConfig

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import architecture
from tests.hf import models


def folder_with(folder, name="llama", **changes):
    models.config(name).save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.mark.lane
def test_a_folder_gives_sizes_tokens_and_precision(tmp_path):
    models.write_tokenizer(folder_with(tmp_path))
    config = pickle.loads(pickle.dumps(hf.transformer_config(tmp_path, "bfloat16")))
    assert isinstance(config, TransformerConfig)
    assert (config.num_attention_heads, config.num_query_groups, config.kv_channels) == (8, 4, 8)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (11, 12, 13)
    assert (config.rotary_base, config.rope_scaling["rope_type"]) == (50, "llama3")
    assert config.share_embeddings_and_output_weights
    assert config.bf16 and config.params_dtype == config.pipeline_dtype == torch.bfloat16
    assert config.recompute_granularity is None


@pytest.mark.lane
@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "num_experts": 6},
        {
            "rope_parameters": {"rope_type": "linear", "rope_theta": 77.0, "factor": 2.0},
            "num_local_experts": 6,
        },
    ],
    ids=["transformers 4", "transformers 5"],
)
def test_either_release_reads_what_either_wrote(tmp_path, spelling):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **spelling}))
    config = hf.transformer_config(tmp_path, "fp32", moe_router_topk=2)
    assert (config.rotary_base, config.rope_scaling["factor"], config.num_moe_experts) == (77, 2, 6)


def test_overrides_reach_both_configs_and_leave_the_given_one():
    original = models.config("qwen2")
    before = original.to_dict()
    config = hf.transformer_config(
        original, "fp16", num_layers=2, rotary_base=9.0, hidden_dropout=0.5
    )
    assert (config.num_layers, config.hidden_dropout, config.fp16) == (2, 0.5, True)
    again = hf.transformer_config(config.hf_config, "fp16")
    assert (again.num_layers, again.rotary_base, again.rope_scaling["factor"]) == (2, 9, 4)
    assert original.to_dict() == before


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_overridden_experts_can_be_exported_and_another_router_cannot(name):
    config = hf.transformer_config(
        models.config(name), "fp32", num_moe_experts=6, moe_ffn_hidden_size=40
    )
    assert (config.num_moe_experts, config.moe_ffn_hidden_size) == (6, 40)
    architecture.require_match(config, config.hf_config, "it")
    config.moe_router_score_function = "sigmoid"
    with pytest.raises(ConfigError, match="moe_router_score_function is 'sigmoid'"):
        architecture.require_match(config, config.hf_config, "it")


def test_an_explicit_granularity_wins():
    for granularity, method in {"full": "uniform", "selective": None, None: None}.items():
        config = hf.transformer_config(
            models.config("llama"), "fp32", recompute_granularity=granularity, **checkpointing()
        )
        assert (config.recompute_granularity, config.recompute_method) == (granularity, method)


def test_our_flags_are_taken_only_when_in_force():
    with pytest.raises(ConfigError, match=r"optimization_level=1.*repatch"):
        hf.transformer_config(models.config("llama"), "fp32", optimization_level=1)
    with settings.override(optimization_level=1, foreign=1):
        config = hf.transformer_config(models.config("llama"), "fp32", optimization_level=1)
        assert config.optimization_level == 1
        with pytest.raises(ConfigError, match="foreign"):
            hf.transformer_config(models.config("llama"), "fp32", foreign=1)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "activations_checkpoint_granularity": st.sampled_from([None, "full", "selective"]),
            "activations_checkpoint_method": st.sampled_from([None, "full", "uniform", "block"]),
            "activations_checkpoint_num_layers": st.sampled_from([None, -1, 1, 2, 4]),
            "use_reentrant": st.booleans(),
        },
    )
)
def test_checkpointing_settings_become_ones_that_megatron_takes(options):
    config = hf.transformer_config(
        models.config("llama"),
        "fp32",
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs=options,
    )
    granularity, method, count = (
        options.get(f"activations_checkpoint_{name}")
        for name in ("granularity", "method", "num_layers")
    )
    assert config.recompute_granularity == (granularity or "full")
    if granularity != "selective":
        every_layer = 4 if method == "block" else 1
        assert config.recompute_method == ("block" if method == "block" else "uniform")
        assert config.recompute_num_layers == (every_layer if count in (None, -1) else count)


def checkpointing(**options):
    options = {f"activations_checkpoint_{name}": value for name, value in options.items()}
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


@pytest.mark.parametrize(
    ("name", "changes", "overrides", "message"),
    [
        ("llama", {"model_type": "gpt2"}, {}, "unknown architecture.*gpt2.*LlamaForCausalLM"),
        ("llama", {"architectures": ["LlamaModel"]}, {}, "unknown architecture.*LlamaModel"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ("llama", {"attention_bias": True}, {}, "attention_bias"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ("llama", {"num_hidden_layers": "four"}, {}, "four"),
        ("llama", {"hidden_size": 32.0}, {}, "hidden_size"),
        ("llama", {"attention_dropout": None}, {}, "attention_dropout"),
        ("mixtral", {"router_jitter_noise": 0.1}, {}, "router_jitter_noise"),
        ("qwen2_moe", {"use_sliding_window": True}, {}, "use_sliding_window"),
        ("llama", {}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("llama", {}, {"hidden_droput": 0.1}, "did you mean hidden_dropout"),
        ("llama", {}, {"tensor_model_parallel_size": 3}, "Megatron refuses.*heads"),
        ("llama", {}, {"dtype": "int8"}, "dtype is 'int8'"),
        ("llama", {}, checkpointing(method="all"), "method is 'all'"),
        ("llama", {}, checkpointing(num_layers=0), "num_layers is 0"),
        ("llama", {}, checkpointing(num_layers=3), "4 layers in runs of 3"),
        ("llama", {}, checkpointing(layers=1), "unknown override"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, name, changes, overrides, message):
    with pytest.raises(ConfigError, match=message):
        hf.transformer_config(
            folder_with(tmp_path, name, **changes), **{"dtype": "fp32"} | overrides
        )


def test_bad_places_and_model_overrides_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="neither a folder nor"):
        hf.load_config(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"cannot read .*config\.json"):
        hf.load_config(tmp_path)
    with pytest.raises(ConfigError, match="did you mean rope_theta"):
        hf.load_config(models.config("llama"), rope_teta=1.0)


def test_a_models_own_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path)  # so that what transformers adds is undone
    folder = folder_with(tmp_path / "model", auto_map={"AutoConfig": "configuration_own.Own"})
    (folder / "configuration_own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig\n"
        "class Own(LlamaConfig): pass\n"
    )
    hf.transformer_config(folder, "fp32")
    assert not (tmp_path / "ran").exists()
    config = hf.transformer_config(folder, "fp32", trust_remote_code=True)
    assert type(config.hf_config).__name__ == "Own" and (tmp_path / "ran").exists()
