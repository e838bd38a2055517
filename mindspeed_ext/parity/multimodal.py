"""The parity run for `--dist-train`: ViTs that feed a GPT, against all of them in one process."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mindspeed_ext.parity.trainer import Trainer  # isort: split

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func

from mindspeed_ext import dist_train
from mindspeed_ext.demo import captioner
from mindspeed_ext.dist_train import state
from mindspeed_ext.parity import model
from mindspeed_ext.parity.job import MultimodalJob, Step

_MOST_IMAGES = 2


def train(job: MultimodalJob) -> list[Step]:
    """Run on every rank of an initialised world."""
    trainer = MultimodalTrainer(job)
    return [trainer.step(number) for number in range(job.steps)]


class MultimodalTrainer(Trainer):
    job: MultimodalJob

    def build(self) -> tuple[Any, list[Any]]:
        job = self.job
        parallel_state.initialize_model_parallel(order=job.order)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        names = [dist_train.get_dist_model_config().name] if state.is_on() else job.names
        chunk = captioner.Captioner({name: self._part(name) for name in names})
        chunk.model_type = ModelType.encoder_or_decoder
        model.set_initial_weights([chunk.cuda(torch.cuda.current_device())])
        return chunk.config, [chunk]

    def _part(self, name: str) -> Any:
        job, is_gpt = self.job, name == self.job.names[-1]
        layout = job.layout | (dist_train.get_dist_model_config().degrees if state.is_on() else {})
        if layout.get("tensor_model_parallel_size", 1) == 1:
            layout["sequence_parallel"] = False
        fields = {key: value for key, value in job.model.items() if is_gpt or "moe" not in key}
        config = model.transformer_config(replace(job, model=fields, layout=layout))
        stage = parallel_state.get_pipeline_model_parallel_rank()
        ends = stage == 0, stage == config.pipeline_model_parallel_size - 1
        if is_gpt:
            return captioner.gpt(config, job.vocab_size, job.seq_length, *ends)
        frozen = name in job.frozen and not state.is_on()  # --dist-train does that itself
        return captioner.ViT(config, *ends).requires_grad_(not frozen)

    def run_schedule(self, number: int, forward_only: bool = False) -> list[Any]:
        job, replicas = self.job, 1
        if state.is_on():
            replicas = state.require_session().placement.layouts[job.names[-1]].dp
        ours = parallel_state.get_data_parallel_world_size()
        size, count = job.micro_batch_size * replicas // ours, job.microbatches // replicas
        starts = range(size * parallel_state.get_data_parallel_rank(), 2**31, size * ours)
        reports = get_forward_backward_func()(
            forward_step_func=functools.partial(self._forward_samples, number),
            data_iterator=(range(start, start + size) for start in starts),
            model=self.models,
            num_microbatches=count,
            seq_length=job.seq_length,
            micro_batch_size=size,
            forward_only=forward_only,
        )
        return [report for report in reports if report]

    def _sample(self, step: int, index: int) -> dict[str, Any]:
        """The second half of every other batch has no images, and texts differ in length."""
        job = self.job
        samples = job.microbatches * job.micro_batch_size
        random = torch.Generator().manual_seed(step * samples + index)
        text = torch.randint(job.vocab_size, [job.seq_length + 1], generator=random)
        length = torch.randint(1, job.seq_length, [], generator=random)
        sample = {"tokens": text[:-1], "labels": text[1:], "length": length}
        most = 0 if step % 2 and index >= samples // 2 else _MOST_IMAGES
        shape = _MOST_IMAGES, captioner.PATCHES, captioner.PIXELS
        return sample | {
            name: [
                torch.randn(shape, generator=random),
                torch.randint(most + 1, [], generator=random),
            ]
            for name in job.names[:-1]
        }

    def _forward_samples(
        self, step: int, microbatches: Iterator[range], chunk: Any
    ) -> tuple[Any, Callable[..., Any]]:
        indices = next(microbatches)
        batch = torch.utils.data.default_collate([self._sample(step, i) for i in indices])
        batch = torch.utils._pytree.tree_map(lambda tensor: tensor.cuda(), batch)

        def reduce(losses: torch.Tensor) -> tuple[Any, ...]:
            mask = torch.arange(losses.shape[1], device=losses.device) < batch["length"][:, None]
            total, count = (losses.float() * mask).sum(), mask.sum().int()
            report = {"index": indices.start // len(indices), "loss": (total / count).item()}
            return total, count, report

        return chunk(batch), reduce
