"""Train a job on its ranks and in one process, and compare the two."""

import os
import traceback
from dataclasses import replace
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.local_ranks import run_ranks, send_message
from mindspeed_ext.parity import Job, Report, compare
from mindspeed_ext.parity.job import MultimodalJob, Step

#: Megatron refuses a combination by one of these.
_REFUSALS = (ConfigError, AssertionError, ValueError, NotImplementedError)


def report(job: Job, verbose: bool = False) -> Report:
    """A job that recomputes also runs with a frozen embedding, as under LoRA."""
    worst = _compare(job, verbose).worst
    if job.layout.get("recompute_granularity") and not job.freeze:
        frozen = _compare(replace(job, freeze=("embedding",), steps=1), verbose).worst
        for kind, (error, where) in frozen.items():
            worst[kind] = max(worst[kind], (error, f"frozen embedding, {where}"))
    return Report(worst)


def _compare(job: Job, verbose: bool) -> Report:
    (oracle,) = run_ranks(_train, 1, job.oracle(), verbose, on_message=_refuse)
    for part in job.freeze:
        if not any(part in piece.key for piece in oracle[0].weights):
            keys = ", ".join(dict.fromkeys(piece.key for piece in oracle[0].weights))
            raise ConfigError(f"--freeze {part} is part of no key; they are {keys}.")
    if oracle[0].norm is None or not any(piece.data.any() for piece in oracle[0].gradients):
        raise ConfigError("every parameter is frozen, which leaves nothing to compare.")
    return compare(oracle, run_ranks(_train, job.world_size, job, verbose, on_message=_refuse))


def _refuse(message: str) -> None:
    raise ConfigError(message)


def _train(job: Any, verbose: bool) -> list[Step]:
    from mindspeed_ext.parity import multimodal, trainer

    if not verbose:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 1)
            os.dup2(null.fileno(), 2)
    kind = multimodal.MultimodalTrainer if isinstance(job, MultimodalJob) else trainer.Trainer
    try:
        run = kind(job)
    except _REFUSALS as error:
        send_message(_describe(error))
        raise
    return [run.step(number) for number in range(job.steps)]


def _describe(error: Exception) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"Megatron refuses this job, in {last.name}: {str(error) or last.line}"
