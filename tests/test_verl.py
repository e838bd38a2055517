"""Unedited verl from PyPI, which reaches our `repatch` through `mindspeed_ext.as_mindspeed`."""

import sys
from pathlib import Path

import pytest
import torch

from mindspeed_ext.local_ranks import loopback_environment
from tests.test_megatron_adaptor import python

PACKAGES = Path(sys.prefix) / "verl_packages"
MODELS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    | {"norm_topk_prob": True, "router_aux_loss_coef": 0.0},
    "qwen2": {},
    "llama": {},
}


def write_model(name, folder):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name, **sizes, **counts, **MODELS[name])
    )
    for key, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in key), 0.2)
    model.bfloat16().save_pretrained(folder)
    words = Tokenizer(WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    tokenizer.save_pretrained(folder)
    return model.float()


@pytest.mark.lane
@pytest.mark.skipif(not PACKAGES.is_dir(), reason=f"verl is not installed in {PACKAGES}")
def test_verls_npu_engine_loads_trains_and_exports_as_transformers_does(tmp_path):
    models = {name: write_model(name, tmp_path / name) for name in MODELS}
    env = {"VERL_USE_EXTERNAL_MODULES": "mindspeed_ext.as_mindspeed", "VERL_ENGINE_DEVICE": "npu"}
    env |= {"HF_HUB_OFFLINE": "1", **loopback_environment()}
    done = python(Path(__file__).with_name("verl_job.py"), tmp_path, path=PACKAGES, **env)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "buffer 7 MB" in done.stdout
    assert "Could not import mindspeed" not in done.stdout + done.stderr

    for name, model in models.items():
        result = torch.load(tmp_path / f"{name}.pt")
        torch.testing.assert_close(result["weights"], model.state_dict(), check_dtype=False)
        texts = [text[None] for text in result["texts"]]
        total = sum(model(text, labels=text).loss * (text.numel() - 1) for text in texts)
        loss = total / sum(text.numel() - 1 for text in texts)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        assert result["losses"][0] == pytest.approx(loss.item(), rel=0.01)  # verl runs in bf16
        assert result["norm"] == pytest.approx(norm.item(), rel=0.03)
        assert result["losses"][2] < 0.8 * result["losses"][0]


def test_the_stand_in_loads_nothing_early_and_never_hides_mindspeed(tmp_path):
    code = """
        import sys, mindspeed_ext.as_mindspeed
        assert "torch" not in sys.modules
        try:
            import mindspeed.megatron_adaptor
        except ImportError as error:
            print(error)
    """
    done = python("-c", code, MINDSPEED_EXT_DEVICE="npu")
    assert "torch_npu cannot be imported" in done.stdout
    assert "mindspeed_ext is not loaded in this process" in done.stderr
    (tmp_path / "mindspeed.py").touch()
    assert "MindSpeed, which is installed" in python("-c", code, path=tmp_path).stderr
