"""Build this rank's part of the tiny GPT, and address its tensors whatever the layout."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig

from mindspeed_ext.parity import plain
from mindspeed_ext.parity.job import Job, Piece
from mindspeed_ext.patches.chunks import accepted as accepted
from mindspeed_ext.patches.chunks import gpt_chunks, sharded_states, shards

DEFAULTS = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "kv_channels": 8,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_aux_loss_coeff": 0.0,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "alltoall",
    "deallocate_pipeline_outputs": True,
    "transformer_impl": "local",
    "gradient_accumulation_fusion": True,
}


def transformer_config(job: Job) -> Any:
    fields = {**accepted(TransformerConfig, **DEFAULTS), **job.model, **job.layout}
    fields.setdefault("pipeline_dtype", fields.get("params_dtype", torch.float32))
    return TransformerConfig(**fields)


def build_chunks(job: Job, config: Any) -> list[Any]:
    """One model a virtual stage, holding its share of weights that depend on their name alone."""
    arguments = {"position_embedding_type": "rope", **job.gpt}
    sizes = {"vocab_size": job.vocab_size, "max_sequence_length": job.seq_length}
    chunks = gpt_chunks(config, **sizes, **arguments)
    for chunk in chunks:
        chunk.model_type = ModelType.encoder_or_decoder
        chunk.cuda(torch.cuda.current_device())
    prepare(job, chunks)
    return chunks


def prepare(job: Job, chunks: list[Any]) -> None:
    """Set the weights, and freeze those that the job names."""
    set_initial_weights(chunks)
    for chunk, state in zip(chunks, sharded_states(chunks), strict=True):
        for name, parameter in chunk.named_parameters():
            if any(part in state[name].key for part in job.freeze):
                parameter.requires_grad_(False)
        if job.plain:
            plain.substitute(chunk)


def set_initial_weights(chunks: list[Any]) -> None:
    for piece in _views(chunks):
        piece.data.copy_(_initial_value(piece)[piece.index])


def _initial_value(piece: Piece) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(piece.key.encode()))
    value = 0.1 * torch.randn(piece.global_shape, generator=generator)
    return value + 1 if "norm" in piece.key and piece.key.endswith("weight") else value


def _views(chunks: list[Any]) -> Iterator[Piece]:
    for shard in shards(chunks):
        yield Piece(shard.key, shard.global_shape, _index(shard), shard.data.detach())


def _index(shard: Any) -> tuple[int | slice, ...]:
    """Leading axes, for the layer and the expert, exist only in the global tensor."""
    stacked = shard.prepend_axis_num
    leading, rest = shard.global_offset[:stacked], shard.global_offset[stacked:]
    return *leading, *(slice(o, o + n) for o, n in zip(rest, shard.local_shape, strict=True))


def weights(chunks: list[Any]) -> list[Piece]:
    return [replace(v, data=v.data.to("cpu", torch.float32, copy=True)) for v in _views(chunks)]


def gradients(chunks: list[Any]) -> list[Piece]:
    """The gradients, addressed by standing them in for their weights."""
    held = [(p, p.detach().clone()) for chunk in chunks for p in chunk.parameters()]
    for parameter, _ in held:
        parameter.data.copy_(parameter.main_grad if parameter.requires_grad else 0)
    pieces = weights(chunks)
    for parameter, data in held:
        parameter.data.copy_(data)
    return pieces
