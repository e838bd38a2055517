"""The parity run on batches of documents. Its oracle runs each document alone."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise

import torch

from mindspeed_ext.parity import Job


@dataclass(frozen=True)
class DocumentsJob(Job):
    alone: bool = False

    def oracle(self):
        return replace(super().oracle(), alone=True)


def job(world_size, layout, model=None, flags=None, **fields):
    return DocumentsJob(
        world_size,
        {"num_layers": 2} | (model or {}),
        layout=layout,
        flags={"reset_attention_mask": True} | (flags or {}),
        **{"steps": 1, "microbatches": 2, "seq_length": 32} | fields,
    )


def batches(job, step):
    from megatron.core import parallel_state

    replica = parallel_state.get_data_parallel_rank()
    for index in range(replica, job.microbatches, parallel_state.get_data_parallel_world_size()):
        generator = torch.Generator().manual_seed(step * job.microbatches + index)
        shape = job.micro_batch_size, job.seq_length + 1
        text = torch.randint(job.vocab_size, shape, generator=generator)
        ends = text[:, :-1] % 7 == 0
        ends[0] &= index > 0  # a sample that is all one document
        yield {"text": text, "document_ends": ends, "index": index}


def _together(data, chunk):
    from mindspeed_ext.parity.batch import this_ranks_part

    text = data["text"].cuda()
    positions = torch.arange(text.shape[1] - 1, device=text.device).repeat(len(text), 1)
    whole = {"tokens": text[:, :-1], "labels": text[:, 1:], "position_ids": positions}
    mine = this_ranks_part({name: x.contiguous() for name, x in whole.items()})
    return chunk(mine["tokens"], mine["position_ids"], None, labels=mine["labels"])


def _alone(data, chunk):
    losses = []
    for text, ends in zip(data["text"][:, None], data["document_ends"], strict=True):
        for start, end in pairwise(sorted({0, *(ends.nonzero()[:, 0] + 1).tolist(), len(ends)})):
            tokens, labels = text[:, start:end], text[:, start + 1 : end + 1]
            losses.append(chunk(tokens, torch.arange(end - start)[None], None, labels=labels))
    return torch.cat(losses, 1)


def _forward(job, iterator, chunk):
    from mindspeed_ext.parity.batch import loss

    data = next(iterator)
    losses = (_alone if job.alone else _together)(data, chunk)
    return losses, lambda x: loss(x, torch.ones_like(x, dtype=torch.bool), data["index"])


def train(job):
    from mindspeed_ext.parity import trainer

    schedule, steps = trainer.get_forward_backward_func, count()

    def on_documents(**given):
        step = next(steps)
        given["data_iterator"] = [batches(job, step) for _ in given["model"]]
        return schedule()(**given | {"forward_step_func": partial(_forward, job)})

    trainer.get_forward_backward_func = lambda: on_documents
    return trainer.train(job)
