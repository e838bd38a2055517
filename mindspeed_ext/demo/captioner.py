"""Vision transformers that feed a GPT: in one process, or under `--dist-train` each on its own."""

import copy
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock

from mindspeed_ext import dist_train

#: An 8 x 8 image is cut into 4 patches of 16 pixels. A caption's first 4 positions receive them.
PATCHES, PIXELS = 4, 16


def own_part(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """This rank's two chunks of the sequence in `dim`, under context parallelism."""
    size = parallel_state.get_context_parallel_world_size()
    if size == 1:
        return tensor
    chunks, rank = tensor.chunk(2 * size, dim), parallel_state.get_context_parallel_rank()
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


class ViT(MegatronModule):
    """Encodes a microbatch's images, of which a sample has any number."""

    def __init__(
        self, config: Any, pre_process: bool, post_process: bool, patches: int = PATCHES
    ) -> None:
        super().__init__(config)
        self.pre_process, self.post_process = pre_process, post_process
        if pre_process:
            self.embedding = torch.nn.Linear(PIXELS, config.hidden_size)
            self.position = torch.nn.Parameter(0.02 * torch.randn(patches, 1, config.hidden_size))
        spec = copy.deepcopy(get_gpt_decoder_block_spec(config, False, config.normalization))
        for layer in spec.layer_specs:
            layer.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
        self.decoder = TransformerBlock(
            config, spec, pre_process=pre_process, post_process=post_process
        )

    def forward(self, images: torch.Tensor, counts: torch.Tensor) -> Any:
        """`images` is [samples, most images, patches, pixels]; sample i has `counts[i]`."""
        if not counts.any():
            return None
        hidden = None
        if self.pre_process:
            real = torch.arange(images.shape[1], device=counts.device) < counts[:, None]
            patches = images[real].transpose(0, 1).to(self.position.dtype)
            hidden = own_part(self.embedding(patches) + self.position, 0)
            if self.config.sequence_parallel:
                hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden)
        hidden = self.decoder(hidden, None)
        if not self.post_process:
            return hidden
        split = ["cp", "sp"] if self.config.sequence_parallel else ["cp"]
        return dist_train.Output(hidden, batch_dim=1, counts=counts.tolist(), split=split)


class Captioner(MegatronModule):
    """Holds those of the named ViTs, and the GPT, that run on this rank."""

    share_embeddings_and_output_weights = False

    def __init__(self, parts: dict[str, Any]) -> None:
        *_, last = parts.values()
        super().__init__(last.config)
        self.pre_process, self.post_process = last.pre_process, last.post_process
        self.pg_collection = getattr(last.decoder, "pg_collection", None)
        self.names = list(parts)
        for name, part in parts.items():
            self.add_module(name, part)

    def set_input_tensor(self, tensors: list[Any]) -> None:
        self.get_submodule(self.names[-1]).decoder.set_input_tensor(tensors[0])

    def forward(self, batch: dict[str, Any]) -> Any:
        """`batch` has tokens, labels, and by ViT's name its images and their counts."""
        *others, name = self.names
        part = self.get_submodule(name)
        if isinstance(part, ViT):
            return part(*batch[name])
        encoded = {other: self.get_submodule(other)(*batch[other]) for other in others}
        inputs = {k: v and v.tensor for k, v in encoded.items()}
        if not others and dist_train.state.is_running():
            inputs = dist_train.get_inputs()
        tokens = batch["tokens"]
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        hidden = _embed(part, batch, positions, inputs) if self.pre_process else None
        tokens, positions, labels = (own_part(t, 1) for t in (tokens, positions, batch["labels"]))
        return part(tokens, positions, None, decoder_input=hidden, labels=labels)


def _embed(gpt: Any, batch: dict[str, Any], positions: Any, inputs: dict[str, Any]) -> Any:
    """The text's embeddings, with each image's features added at the start of its own text."""
    hidden = gpt.embedding(batch["tokens"], positions)
    for name, features in inputs.items():
        if features is not None:
            owners = torch.repeat_interleave(batch[name][1])
            start, rest = hidden[: len(features)], hidden[len(features) :]
            hidden = torch.cat([start.index_add(1, owners, features.to(start.dtype)), rest])
    hidden = own_part(hidden, 0)
    if gpt.config.sequence_parallel:
        return tensor_parallel.scatter_to_sequence_parallel_region(hidden)
    return hidden


def gpt(config: Any, vocab_size: int, seq_length: int, first: bool, last: bool) -> Any:
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, config.normalization),
        vocab_size,
        seq_length,
        pre_process=first,
        post_process=last,
        position_embedding_type="rope",
        scatter_embedding_sequence_parallel=False,
    )
