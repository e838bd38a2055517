"""Hugging Face models on Megatron. transformers is imported only when a function needs it."""

from mindspeed_ext import megatron_adaptor  # noqa: F401

# isort: split
from mindspeed_ext.hf.config import ModelConfig, transformer_config
from mindspeed_ext.hf.exporting import export_weights
from mindspeed_ext.hf.loading import load_weights
from mindspeed_ext.hf.model import build_model
from mindspeed_ext.hf.saving import save_pretrained
from mindspeed_ext.hf.source import load_config, load_tokenizer

__all__ = [
    "ModelConfig",
    "build_model",
    "export_weights",
    "load_config",
    "load_tokenizer",
    "load_weights",
    "save_pretrained",
    "transformer_config",
]
