"""Train a job on its ranks and in one process, and compare the two."""

import os
import traceback
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.local_ranks import run_ranks, send_message
from mindspeed_ext.parity import Job, Report, compare
from mindspeed_ext.parity.job import MultimodalJob, Step

#: Megatron refuses a combination by one of these.
_REFUSALS = (ConfigError, AssertionError, ValueError, NotImplementedError)


def report(job: Job, verbose: bool = False) -> Report:
    ranks = run_ranks(_train, job.world_size, job, verbose, on_message=_refuse)
    return compare(run_ranks(_train, 1, job.oracle(), verbose, on_message=_refuse)[0], ranks)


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
