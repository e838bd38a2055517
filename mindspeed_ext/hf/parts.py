"""This rank's share of each Hugging Face tensor, as views of its parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core.models.gpt import GPTModel

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import names
from mindspeed_ext.patches import chunks as megatron


class Box(NamedTuple):
    """A block of the Hugging Face tensor `name`, whose shape is `whole`."""

    name: str
    whole: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.shape, strict=True))


@dataclass
class Part:
    box: Box
    #: The views whose rows, one after another, fill the box.
    views: list[torch.Tensor]
    #: Whether another rank or stage is the one that a checkpoint takes it from.
    is_copy: bool

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        """Contiguous, and the parameter's own memory where possible."""
        joined = self.views[0] if len(self.views) == 1 else torch.cat(self.views)
        return joined.to(dtype).contiguous()

    def write(self, value: torch.Tensor) -> None:
        for view, rows in zip(self.views, value.split([len(v) for v in self.views]), strict=True):
            view.copy_(rows)


def modules(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple | torch.nn.ModuleList) else [model]


def chunks_of(model: Any) -> list[Any]:
    """The GPTModels inside a module or a list of them, under DDP and Float16Module."""
    chunks = []
    for module in modules(model):
        while not isinstance(module, GPTModel):
            if not hasattr(module, "module"):
                raise ConfigError(f"expected a GPTModel, not a {type(module).__name__}")
            module = module.module
        chunks.append(module)
    stages = (chunks[0].config.virtual_pipeline_model_parallel_size or 1) if chunks else 1
    if len(chunks) != stages:
        raise ConfigError(f"got {len(chunks)} model chunks, but this rank has {stages}")
    return chunks


def split(chunks: list[Any], hf_config: Any) -> tuple[list[Part], list[torch.Tensor]]:
    """The parts, and the rows that only pad the vocabulary."""
    layers = (module for chunk in chunks for module in chunk.modules())
    if not all(getattr(layer, "use_shared_expert_gate", True) for layer in layers):
        raise ConfigError("the model's shared experts have no gate, and Qwen's do")
    parts: list[Part] = []
    padding = []
    memory = {_memory(parameter) for chunk in chunks for parameter in chunk.parameters()}
    for shard in megatron.shards(chunks):
        parts += of_shard(shard, chunks[0].config, hf_config)
        if _memory(shard.data) not in memory or shard.data.shape != shard.local_shape:
            raise ConfigError(f"{shard.key} is flattened or quantized, which is not supported")
        if shard.key in names.VOCABULARY:
            real = max(0, hf_config.vocab_size - shard.global_offset[0])
            padding.append(shard.data.detach()[real:])
    return parts, padding


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def of_shard(shard: Any, config: Any, hf_config: Any) -> Iterator[Part]:
    leading = shard.prepend_axis_num
    (rows, *columns), (first, *across) = shard.global_shape[leading:], shard.global_offset[leading:]
    data = shard.data.detach()
    found: dict[str, tuple[names.RowRange, int, list[torch.Tensor]]] = {}
    at = -first  # where the next run starts, in this shard's rows
    for run in names.runs(shard.key, shard.global_offset[:leading], rows, config, hf_config):
        low, high = max(at, 0), min(at + run.length, len(data))
        if low < high:
            found.setdefault(run.name, (run, run.start + low - at, []))[2].append(data[low:high])
        at += run.length
    replica = shard.replica_id
    is_copy = any(replica) if isinstance(replica, tuple) else bool(replica)
    for name, (run, start, views) in found.items():
        shape = (sum(map(len, views)), *data.shape[1:])
        yield Part(Box(name, (run.total, *columns), (start, *across), shape), views, is_copy)
