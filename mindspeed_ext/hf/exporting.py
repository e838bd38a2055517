"""Put Hugging Face's tensors together again from the ranks' parts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import architecture, parts, ranks, source
from mindspeed_ext.hf.config import as_dtype
from mindspeed_ext.hf.parts import Box
from mindspeed_ext.patches.chunks import awaits_gather
from mindspeed_ext.patches.sharded_optimizer import gathering


class Export:
    """Who holds which box of each tensor. Every rank makes one, and calls its methods alike."""

    def __init__(self, model: Any, config: Any, dtype: torch.dtype | str | None) -> None:
        ranks.together("cannot export", lambda: self._check(model, config, dtype))
        with _up_to_date(model):
            held, _ = ranks.together("cannot export", lambda: parts.split(self.chunks, self.config))
        self.mine = {part.box: part for part in held if not part.is_copy}
        self.rank = dist.get_rank()
        #: For each tensor, the global rank that supplies each of its boxes.
        self.holders: dict[str, dict[Box, int]] = {}
        for rank, boxes in ranks.gather((self.rank, list(self.mine))):
            for box in boxes:
                self.holders.setdefault(box.name, {}).setdefault(box, rank)
        for name, holders in self.holders.items():
            if sum(math.prod(box.shape) for box in holders) != math.prod(self.shape(name)):
                raise ConfigError(f"cannot export: the ranks' parts do not add up to {name}")

    def _check(self, model: Any, config: Any, dtype: torch.dtype | str | None) -> None:
        self.chunks = parts.chunks_of(model)
        for module, chunk in zip(parts.modules(model), self.chunks, strict=True):
            if not hasattr(module, "ddp_config") and awaits_gather(chunk):
                raise ConfigError("the latest update is on other ranks; pass the wrapped model")
        ours = self.chunks[0].config
        config = getattr(ours, "hf_config", None) if config is None else config
        if config is None:
            raise ConfigError("pass config=, the Hugging Face config, its folder or its name")
        tied = self.chunks[0].share_embeddings_and_output_weights
        self.config = source.load_config(config, tie_word_embeddings=tied)
        architecture.require_match(ours, self.config, "the Hugging Face config")
        architecture.require_same_rope(self.chunks[0], self.config)
        self.dtype = as_dtype(dtype or ours.params_dtype)

    def shape(self, name: str) -> tuple[int, ...]:
        return next(iter(self.holders[name])).whole

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=torch.cuda.current_device())

    def on_all_ranks(self, name: str) -> torch.Tensor:
        whole = self.empty(self.shape(name))
        for box, holder in self.holders[name].items():
            place = whole[box.slices]
            buffer = place if place.is_contiguous() else self.empty(box.shape)
            if holder == self.rank:
                torch.cat([view.to(self.dtype) for view in self.mine[box].views], out=buffer)
            dist.broadcast(buffer, holder, ranks.group())
            if buffer is not place:
                place.copy_(buffer)
        return whole

    def on_one_rank(self, name: str, owner: int) -> torch.Tensor | None:
        """The tensor on `owner`, where it may share a parameter's memory, and None elsewhere."""
        holders = self.holders[name]
        if self.rank != owner:
            for box in (box for box, holder in holders.items() if holder == self.rank):
                dist.send(self.mine[box].read(self.dtype), owner, ranks.group())
            return None
        if list(holders.values()) == [owner]:
            return self.mine[next(iter(holders))].read(self.dtype)
        whole = self.empty(self.shape(name))
        for box, holder in holders.items():
            place = whole[box.slices]
            if holder == owner:
                torch.cat([view.to(self.dtype) for view in self.mine[box].views], out=place)
            elif place.is_contiguous():
                dist.recv(place, holder, ranks.group())
            else:
                dist.recv(buffer := self.empty(box.shape), holder, ranks.group())
                place.copy_(buffer)
        return whole


@contextmanager
def _up_to_date(model: Any) -> Iterator[None]:
    """A sharded optimizer may leave other ranks' updates until the next forward pass."""
    stack = ExitStack()
    try:
        for module in parts.modules(model):
            if hasattr(module, "ddp_config"):
                stack.enter_context(gathering.whole_weights(module))
        yield
    finally:
        stack.close()  # as on success, so that the model can go on training


def export_weights(
    model: Any, *, config: Any = None, dtype: torch.dtype | str | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each Hugging Face name with a new, whole tensor, one at a time. Exhaust it on every rank.

    `config` is for a model that `build_model` did not make.
    """
    export = Export(model, config, dtype)
    return ((name, export.on_all_ranks(name)) for name in export.holders)
