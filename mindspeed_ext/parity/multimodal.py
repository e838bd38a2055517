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
from mindspeed_ext.dist_train.batches import Cut
from mindspeed_ext.parity import model
from mindspeed_ext.parity.batch import sum_over_sequence
from mindspeed_ext.parity.job import MultimodalJob, Piece, Step
from mindspeed_ext.patches import changes, release

_MOST_IMAGES = 2


def train(job: MultimodalJob) -> list[Step]:
    """Run on every rank of an initialised world."""
    trainer = MultimodalTrainer(job)
    return [trainer.step(number) for number in range(job.steps)]


class MultimodalTrainer(Trainer):
    """Trains the sub-model in use. That of a rank's owner has one for each colocated model."""

    job: MultimodalJob

    def build(self) -> tuple[Any, list[Any]]:
        job = self.job
        self.colocated_models: dict[str, MultimodalTrainer] = {}
        if not (state.is_running() and dist_train.get_dist_model_config().shares):
            parallel_state.initialize_model_parallel(order=job.order)
            for name in dist_train.get_local_names()[:-1] if state.is_on() else ():
                with dist_train.use(name):
                    self.colocated_models[name] = type(self)(job)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        names = [dist_train.get_dist_model_config().name] if state.is_on() else job.names
        chunk = captioner.Captioner({name: self._part(name) for name in names})
        chunk.model_type = ModelType.encoder_or_decoder
        model.prepare(job, [chunk.cuda(torch.cuda.current_device())])
        return chunk.config, [chunk]

    def _from_colocated(self, method: str) -> list[Any]:
        found = []
        for name, colocated_model in self.colocated_models.items():
            with dist_train.use(name):
                found += getattr(colocated_model, method)()
        return found

    def gradients(self) -> list[Piece]:
        return self._from_colocated("gradients") + super().gradients()

    def weights(self) -> list[Piece]:
        return self._from_colocated("weights") + super().weights()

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
        return captioner.ViT(config, *ends, job.patches).requires_grad_(not frozen)

    def run_schedule(self, number: int, forward_only: bool = False) -> list[Any]:
        trainers = [*self.colocated_models.values(), self]
        for colocated_model in self.colocated_models.values():
            colocated_model.models[0].zero_grad_buffer()
        shares = self._shares(number)
        reports = get_forward_backward_func()(
            forward_step_func=functools.partial(self._forward_samples, number),
            data_iterator=list(map(iter, shares)),
            model=[trainer.models[0] for trainer in trainers],
            num_microbatches=len(shares[-1]),
            seq_length=self.job.seq_length,
            micro_batch_size=len(shares[-1][0]),
            forward_only=forward_only,
        )
        return [line for report in reports for line in report.get("lines", ())]

    def _shares(self, step: int) -> list[list[list[int]]]:
        """The microbatches of each sub-model on this rank."""
        job = self.job
        samples = list(range(job.microbatches * job.micro_batch_size))
        if not state.is_on():
            return [Cut(1, 1, job.micro_batch_size).of(samples, 0)]
        placement, shares = state.require_session().placement, []
        replicas = [placement.layouts[n].dp for n in (job.names[-1], placement.config.main.name)]
        size = job.micro_batch_size * replicas[0] // replicas[1]
        drawn = (self._sample(step, index) for index in samples)
        costs = [{n: s[n][1] for n in job.names[:-1]} for s in drawn] if job.balance else None
        whole = () if job.balance == "samples" else None
        for name in dist_train.get_local_names():
            with dist_train.use(name):
                shares.append(dist_train.get_samples(len(samples), size, costs, whole))
        return shares

    def _sample(self, step: int, index: int) -> dict[str, Any]:
        """The second half of every other batch has no images, and texts differ in length."""
        job = self.job
        samples = job.microbatches * job.micro_batch_size
        random = torch.Generator().manual_seed(step * samples + index)
        text = torch.randint(job.vocab_size, [job.seq_length + 1], generator=random)
        length = torch.randint(1, job.seq_length, [], generator=random)
        sample = {"tokens": text[:-1], "labels": text[1:], "length": length}
        most = 0 if step % 2 and index >= samples // 2 else _MOST_IMAGES
        shape = _MOST_IMAGES, job.patches, captioner.PIXELS
        return sample | {
            name: [
                torch.randn(shape, generator=random),
                torch.randint(most + 1, [], generator=random),
            ]
            for name in job.names[:-1]
        }

    def _forward_samples(
        self, step: int, microbatches: Iterator[list[int]], chunk: Any
    ) -> tuple[Any, Callable[..., Any]]:
        indices = next(microbatches)
        batch = torch.utils.data.default_collate([self._sample(step, i) for i in indices])
        batch = torch.utils._pytree.tree_map(lambda tensor: tensor.cuda(), batch)

        def reduce(losses: torch.Tensor) -> tuple[Any, ...]:
            places = torch.arange(self.job.seq_length, device=losses.device)
            mask = captioner.own_part(places < batch["length"][:, None], 1)
            sums, count = (losses.float() * mask).sum(1), batch["length"].sum()
            whole = sum_over_sequence(sums)
            lines = [{"index": indices[0] // len(indices), "loss": (whole.sum() / count).item()}]
            if self.job.balance == "samples":
                lines = [
                    {"index": i, "loss": x.item()} for i, x in zip(indices, whole, strict=True)
                ]
            if not self.config.calculate_per_token_loss:
                return sums.sum() / count, {"lines": lines}
            count = mask.sum() if release.has(changes.LOCAL_TOKEN_COUNTS) else count
            return sums.sum(), count.int(), {"lines": lines}

        return chunk(batch), reduce
