"""This rank's part of a Hugging Face model, as Megatron's GPTModel."""

import functools
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.module import Float16Module

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import architecture, loading, names, source
from mindspeed_ext.hf.config import ModelConfig, group_sizes
from mindspeed_ext.patches import chunks as megatron
from mindspeed_ext.utils.attrs import swapped

_MEGATRONS_SEED = 1234


def build_model(
    config: ModelConfig, weights: source.Location | None = None, parallel_output: bool = True
) -> list[Any]:
    """One module a virtual stage, on the device, with the `weights` of a folder or a hub model.

    Without them, the weights are random. Without `parallel_output`, every tensor-parallel rank
    gets all the logits, which is for inference: the loss from `labels` needs them split.
    """
    _check(config)
    if not tensor_parallel.get_cuda_rng_tracker().get_states():
        stage = parallel_state.get_pipeline_model_parallel_rank()  # or stages would draw alike
        tensor_parallel.model_parallel_cuda_manual_seed(_MEGATRONS_SEED + 100 * stage)
    if weights is not None and _must_untie(config, weights):
        config.share_embeddings_and_output_weights = config.hf_config.tie_word_embeddings = False
    with swapped(config, perform_initialization=config.perform_initialization and weights is None):
        chunks = _chunks(config, parallel_output)
    model = [chunk.cuda(torch.cuda.current_device()) for chunk in chunks]
    if config.bf16 or config.fp16:
        model = [Float16Module(config, chunk) for chunk in model]
    if weights is not None:
        loading.load_weights(model, weights)
    return model


def _must_untie(config: ModelConfig, weights: source.Location) -> bool:
    """Whether the files call themselves tied, as `config` does, but hold two matrices."""
    if not (config.share_embeddings_and_output_weights and loading.has_own_head(weights)):
        return False
    return bool(source.read_config(source.folder_of(weights)).tie_word_embeddings)


def _check(config: ModelConfig) -> None:
    if not isinstance(config, ModelConfig):
        raise ConfigError("build_model needs the result of hf.transformer_config")
    if not (sizes := group_sizes(bool(config.num_moe_experts))):
        raise ConfigError("build_model needs initialize_model_parallel to have been called.")
    for name, size in sizes.items():
        if (own := getattr(config, name)) != size:
            raise ConfigError(f"the config's {name} is {own}, but the process groups' is {size}")


def _chunks(config: ModelConfig, parallel_output: bool) -> list[Any]:
    padding = -config.vocab_size % config.tensor_model_parallel_size
    with source.explained("Megatron cannot build this model"):
        chunks = megatron.gpt_chunks(
            config,
            config.transformer_impl == "transformer_engine",
            vocab_size=config.vocab_size + padding,
            max_sequence_length=config.max_position_embeddings,
            share_embeddings_and_output_weights=config.share_embeddings_and_output_weights,
            position_embedding_type="rope",
            rotary_base=config.rotary_base,
            parallel_output=parallel_output,
        )
    frequencies, _ = architecture.rope(config.hf_config)
    for chunk in chunks:
        chunk.rotary_pos_emb.inv_freq.copy_(frequencies)
    if padding and chunks[-1].post_process:
        hide = functools.partial(_hide_padding, _first_token(chunks), config.vocab_size, padding)
        chunks[-1].output_layer.register_forward_hook(hide)
    return chunks


def _first_token(chunks: list[Any]) -> int:
    """Where this rank's share of the vocabulary starts."""
    shard = next(shard for shard in megatron.shards(chunks) if shard.key in names.VOCABULARY)
    return int(shard.global_offset[0])


def _hide_padding(first: int, size: int, padding: int, layer: Any, inputs: Any, output: Any) -> Any:
    """Give the tokens that pad the vocabulary no probability, so that the loss is unchanged."""
    logits, bias = output
    real = size if logits.shape[-1] == size + padding else size - first
    if real >= logits.shape[-1]:
        return output
    hidden = torch.arange(logits.shape[-1], device=logits.device) >= real
    return logits.masked_fill(hidden, torch.finfo(logits.dtype).min / 2), bias
