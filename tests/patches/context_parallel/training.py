"""The parity run with other kinds of batch, and with a record of the groups that carried data."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from mindspeed_ext.parity import Job

#: Packed sequences, with their padding and without.
SLOTS, LENGTHS = (16, 32, 16), (16, 21, 3)


@dataclass(frozen=True)
class BatchJob(Job):
    #: "text", "documents" (a mask, and a loss mask) or "packed".
    batch: str = "text"
    #: Descriptions of the groups on which attention must send.
    traffic: frozenset = frozenset()

    def oracle(self):
        oracle = replace(super().oracle(), traffic=frozenset())
        return replace(oracle, batch=self.batch.replace("packed", "unpacked"))


def _documents(text, owner, counted):
    """Attention within each document, and positions that start anew."""
    owner, counted = owner.to(text.device), counted.to(text.device)
    later = owner.new_ones(owner.shape[1], owner.shape[1], dtype=torch.bool).triu(1)
    return {
        "tokens": text[:, :-1].contiguous(),
        "labels": text[:, 1:].contiguous(),
        "position_ids": (owner[:, :, None] == owner[:, None]).tril().sum(2) - 1,
        "attention_mask": (later | (owner[:, :, None] != owner[:, None]))[:, None],
        "loss_mask": counted,
    }


def _cut_packed(batch):
    """By Megatron's own helper, in the releases that have one."""
    from megatron.core import parallel_state, utils
    from megatron.core.packed_seq_params import PackedSeqParams

    from mindspeed_ext.parity.batch import this_ranks_part
    from mindspeed_ext.patches import release
    from tests.context_parallel.cases import held

    real, padded = (torch.tensor([0, *accumulate(n)]).int().cuda() for n in (LENGTHS, SLOTS))
    batch, longest = batch | {"attention_mask": None}, max(SLOTS)
    if release.at_least("0.17"):
        batch = this_ranks_part(
            batch | {"cu_seqlens": real[None], "cu_seqlens_padded": padded[None]}
        )
    elif release.at_least("0.16"):
        return utils.get_thd_batch_on_this_cp_rank(batch, real, padded, torch.tensor([longest]))
    else:
        group = parallel_state.get_context_parallel_group()
        rows = held(SLOTS, group.rank(), group.size())
        batch = {name: x if x is None else x[:, rows] for name, x in batch.items()}
    return batch, PackedSeqParams("thd", real, real, padded, padded, longest, longest)


def _forward(job, chunk, text, index):
    from mindspeed_ext.parity.batch import loss, this_ranks_part

    if job.batch == "documents":
        batch = _documents(text, (text[:, 1:] % 7 == 0).cumsum(1), text[:, 1:] % 3 > 0)
    else:
        owner = torch.repeat_interleave(torch.tensor(SLOTS))[None]
        real = torch.cat([torch.arange(s) < n for s, n in zip(SLOTS, LENGTHS, strict=True)])
        batch = _documents(text, owner, real[None])
    batch, packing = _cut_packed(batch) if job.batch == "packed" else (this_ranks_part(batch), None)
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    losses = chunk(*inputs, labels=batch["labels"], packed_seq_params=packing)
    return losses, lambda losses: loss(losses, batch["loss_mask"], index)


class _Watched:
    """Stands for torch.distributed in the attention's modules. Calls still go through."""

    def __init__(self):
        self.groups = set()

    def __getattr__(self, name):
        found = getattr(torch.distributed, name)
        if name not in ("P2POp", "all_to_all_single", "all_gather_into_tensor"):
            return found

        def noted(*args, **kwargs):
            given = (*args, *kwargs.values())
            self.groups |= {x.group_desc for x in given if hasattr(x, "group_desc")}
            return found(*args, **kwargs)

        return noted


def train(job):
    from mindspeed_ext.context_parallel import routes, ulysses
    from mindspeed_ext.parity import batch, trainer

    routes.dist = ulysses.dist = watched = _Watched()
    if job.batch != "text":
        batch.forward = _forward
    steps = trainer.train(job)
    assert watched.groups == job.traffic
    return steps
