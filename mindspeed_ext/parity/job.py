"""What to train, and what a rank brings back."""

from dataclasses import dataclass, field, replace
from math import gcd, lcm
from typing import Any

import torch

from mindspeed_ext.dist_train import config_file
from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.placement import Placement


@dataclass(frozen=True)
class Job:
    world_size: int = 1
    #: `TransformerConfig` fields that define the model; the one-process run shares them.
    model: dict[str, Any] = field(default_factory=dict)
    #: `GPTModel` arguments, also shared.
    gpt: dict[str, Any] = field(default_factory=dict)
    #: `TransformerConfig` fields that must not change the result: degrees, recomputation...
    layout: dict[str, Any] = field(default_factory=dict)
    #: `DistributedDataParallelConfig` fields, `use_distributed_optimizer` among them.
    ddp: dict[str, Any] = field(default_factory=dict)
    #: `OptimizerConfig` fields that define the update; the one-process run shares them.
    update: dict[str, Any] = field(default_factory=dict)
    #: `OptimizerConfig` fields that must not change the result, such as offloading.
    optimizer: dict[str, Any] = field(default_factory=dict)
    #: Our flags, by argument name.
    flags: dict[str, Any] = field(default_factory=dict)
    order: str = "tp-cp-ep-dp-pp"
    steps: int = 3
    microbatches: int = 4
    micro_batch_size: int = 2
    seq_length: int = 16
    vocab_size: int = 96
    #: Loss masks differ between samples. Of four microbatches, one counts one token, and one none.
    uneven: bool = False
    #: The model is told that each of those samples ends in padding.
    padded: bool = False
    #: A sample holds several documents, which are "masked" from each other, or "packed" into one
    #: row a microbatch. Each is a multiple of a quarter of the sequence.
    documents: str = ""
    #: Parameters whose checkpoint key contains one of these are not trained.
    freeze: tuple[str, ...] = ()
    #: This many microbatches in a row go through the model at once: on as many replicas, or
    #: joined on fewer. A loss over the global batch depends on that number.
    concurrent: int = 1
    #: Norms and attention to packed documents are computed without our layers.
    plain: bool = False

    def oracle(self) -> "Job":
        """The same model and data in one process, at optimization level 0."""
        layout, flags = {"gradient_accumulation_fusion": False}, {"optimization_level": 0}
        single = replace(self, world_size=1, order=Job.order, ddp={}, optimizer={})
        return replace(single, layout=layout, flags=flags, plain=True)


@dataclass(frozen=True)
class MultimodalJob(Job):
    """`micro_batch_size` and `microbatches` are those of the GPT, summed over its replicas."""

    #: The sub-models: ViTs, and last the GPT, which takes them all as inputs.
    names: tuple[str, ...] = ("vit", "gpt")
    frozen: tuple[str, ...] = ()
    patches: int = 4
    #: "whole" balances the GPT's microbatches by their images, and "samples" single samples.
    balance: str = ""

    @classmethod
    def for_config(cls, path: str, **fields: Any) -> "MultimodalJob":
        """Sizes, given or not, are rounded up to what the config's layouts can divide."""
        config = config_file.read(path)
        flags = {"dist_train": True, "dist_train_config": path, **fields.pop("flags", {})}
        job = cls(
            world_size=config.ranks(config.last).stop,
            names=tuple(entry.name for entry in config.models),
            frozen=tuple(entry.name for entry in config.models if entry.forward_only),
            flags=flags,
            **fields,
        )
        return job._fitted(Placement.of(config, job.world_size, {}))

    def _fitted(self, placement: Placement) -> "MultimodalJob":
        config, layouts = placement.config, list(placement.layouts.values())
        replicas, split = layouts[-1].dp, self.layout.get("sequence_parallel")
        replica_sets = (
            layout.dp // gcd(layout.dp, model.span or 1)
            for model, layout in zip(config.models, layouts, strict=True)
            if model.span or model is config.main or not model.shares
        )
        size = _up(self.micro_batch_size, lcm(*replica_sets) // replicas)
        main_size = size * replicas // placement.layouts[config.main.name].dp
        chunks = [(2 * at.cp if at.cp > 1 else 1) * (at.tp if split else 1) for at in layouts]
        patches = _up(self.patches, lcm(*chunks[:-1]))
        return replace(
            self,
            micro_batch_size=size,
            microbatches=_up(self.microbatches, Batches.of(placement, main_size).multiple // size),
            patches=patches,
            seq_length=_up(max(self.seq_length, patches), chunks[-1]),
        )


def _up(number: int, unit: int) -> int:
    return number + -number % unit


@dataclass(frozen=True)
class Piece:
    """A rank's part of a tensor, placed as in a distributed checkpoint."""

    key: str
    global_shape: tuple[int, ...]
    index: tuple[int | slice, ...]
    data: torch.Tensor


@dataclass(frozen=True)
class Step:
    #: By microbatch of the global batch; empty before the last pipeline stage.
    losses: dict[int, float]
    gradients: list[Piece]
    #: None on the ranks of a frozen sub-model.
    norm: float | None
    weights: list[Piece]
