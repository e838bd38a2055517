"""One rank's training run, on megatron.core's own schedule, DDP and optimizer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mindspeed_ext import megatron_adaptor  # isort: split

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module

from mindspeed_ext.parity import batch, model
from mindspeed_ext.parity.job import Job, Piece, Step
from mindspeed_ext.patches.sharded_optimizer import gathering

_DEGREES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


def train(job: Job) -> list[Step]:
    """Run on every rank of an initialised world."""
    trainer = Trainer(job)
    return [trainer.step(number) for number in range(job.steps)]


class Trainer:
    learning_rate = 1e-3

    def __init__(self, job: Job) -> None:
        self.job = job
        megatron_adaptor.configure(**job.flags)
        config, self.chunks = self.build()
        self.config = config
        fields = {"grad_reduce_in_fp32": True, **job.ddp}
        if job.flags.get("zero_stage"):
            fields["use_distributed_optimizer"] = True
        self.ddp_config = DistributedDataParallelConfig(**fields)
        self.models = [self._wrap(chunk) for chunk in self.chunks]
        self.optimizer = get_megatron_optimizer(self._optimizer_config(), self.models)
        config.finalize_model_grads_func = finalize_model_grads
        if config.fp16 or (job.update | job.optimizer).get("loss_scale"):
            config.grad_scale_func = self.optimizer.scale_loss
        if self.ddp_config.overlap_grad_reduce:
            config.no_sync_func = self._of_each_chunk("no_sync")
        if self.ddp_config.overlap_param_gather and self.ddp_config.align_param_gather:
            config.param_sync_func = self._of_each_chunk("start_param_sync")

    def _wrap(self, chunk: Any) -> Any:
        config, wrapper = self.config, DistributedDataParallel
        if self.job.flags.get("zero_stage") == 2:
            from megatron.core.distributed.fsdp import mcore_fsdp_adapter

            wrapper = mcore_fsdp_adapter.FullyShardedDataParallel
        halved = config.bf16 or config.fp16
        return wrapper(config, self.ddp_config, Float16Module(config, chunk) if halved else chunk)

    def _of_each_chunk(self, name: str) -> Any:
        methods = [getattr(chunk, name) for chunk in self.models]
        return methods if len(methods) > 1 else methods[0]

    def build(self) -> tuple[Any, list[Any]]:
        """Make the groups; return the config and this rank's model chunks."""
        config = model.transformer_config(self.job)
        degrees = {name: getattr(config, name) for name in _DEGREES}
        instances = self.job.ddp.get("num_distributed_optimizer_instances", 1)
        parallel_state.initialize_model_parallel(
            **degrees,
            hierarchical_context_parallel_sizes=config.hierarchical_context_parallel_sizes,
            order=self.job.order,
            num_distributed_optimizer_instances=instances,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        return config, model.build_chunks(self.job, config)

    def _optimizer_config(self) -> Any:
        fields = dict(
            lr=self.learning_rate,
            weight_decay=0.1,
            adam_eps=1e-4,  # at the default, rounding in near-zero gradients decides the update
            clip_grad=0.5,
            bf16=self.config.bf16,
            fp16=self.config.fp16,
            initial_loss_scale=2**10,  # from the default, the first steps would all overflow
            params_dtype=self.config.params_dtype,
            use_distributed_optimizer=self.ddp_config.use_distributed_optimizer,
        )
        overlap = self.ddp_config.overlap_param_gather
        fields |= model.accepted(OptimizerConfig, overlap_param_gather=overlap)
        return OptimizerConfig(**fields | self.job.update | self.job.optimizer)

    def step(self, number: int) -> Step:
        """Train on global batch `number`, and record all that is compared."""
        losses = self.forward_backward(number)
        gradients = self.gradients()
        _, norm, _ = self.optimizer.step()
        return Step(losses, gradients, None if norm is None else float(norm), self.weights())

    def gradients(self) -> list[Piece]:
        """The reduced gradients, whole on every data-parallel rank, without the loss scale."""
        scale = float(self.optimizer.get_loss_scale()) if self.config.grad_scale_func else 1
        pieces = self._read(model.gradients, gathering.whole_gradients)
        return [replace(piece, data=piece.data / scale) for piece in pieces]

    def weights(self) -> list[Piece]:
        return self._read(model.weights, gathering.whole_weights)

    def _read(self, read: Callable[..., list[Piece]], whole: Callable[..., Any]) -> list[Piece]:
        with contextlib.ExitStack() as stack:
            for chunk in self.models:
                stack.enter_context(whole(chunk))
            return read(self.chunks)

    def forward_backward(self, number: int) -> dict[int, float]:
        """Compute the gradients of global batch `number`; return the losses, by microbatch."""
        for chunk in self.models:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        return {report["index"]: report["loss"] for report in self.run_schedule(number)}

    def run_schedule(self, number: int, forward_only: bool = False) -> list[Any]:
        job = self.job
        replicas = parallel_state.get_data_parallel_world_size()
        joined = max(1, job.concurrent // replicas)
        runs = [range(start, start + joined) for start in range(0, job.microbatches, joined)]
        mine = runs[parallel_state.get_data_parallel_rank() :: replicas]
        rows, length = job.micro_batch_size * joined, job.seq_length
        if job.documents == "packed":
            rows, length = 1, rows * length
        return get_forward_backward_func()(
            forward_step_func=functools.partial(self._forward, number),
            data_iterator=[iter(mine) for _ in self.models],
            model=self.models,
            num_microbatches=len(mine),
            seq_length=length,
            micro_batch_size=rows,
            forward_only=forward_only,
        )

    def sample(self, generator: torch.Generator) -> torch.Tensor:
        """One microbatch of token ids, one longer than the sequence."""
        shape = (self.job.micro_batch_size, self.job.seq_length + 1)
        return torch.randint(self.job.vocab_size, shape, generator=generator)

    def _forward(
        self, step: int, runs: Iterator[range], chunk: Any
    ) -> tuple[torch.Tensor, Callable[..., Any]]:
        job, indices = self.job, next(runs)
        seeds = (step * job.microbatches + index for index in indices)
        text = torch.cat([self.sample(torch.Generator().manual_seed(seed)) for seed in seeds])
        return batch.forward(job, chunk, text.cuda(), indices[0])
