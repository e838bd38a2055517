"""Continue from the newest complete rescue checkpoint, if no ordinary one is as new."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import streams, tracker
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.high_availability import files
from mindspeed_ext.patches.checkpoints.refusals import from_all_ranks
from mindspeed_ext.patches.checkpoints.resuming import reseed
from mindspeed_ext.patches.groups.state import say
from mindspeed_ext.patches.high_availability import rescue
from mindspeed_ext.patches.high_availability.model_state import ModelState


@dataclass(frozen=True)
class Found:
    folder: Path
    progress: dict[str, Any]
    model: dict[str, Any]
    #: None where they belong to other ranks or another kind of device.
    streams: dict[str, Any] | None


def find(model: ModelState) -> Found | None:
    """The same checkpoint on every rank, all of which have read their part of it."""
    save = settings.get().save
    last = tracker.read(save) or 0
    for folder in from_all_ranks(files.newer_than(save, last) if dist.get_rank() == 0 else [])[0]:
        found, problem = None, None
        try:
            found = _read(folder, model, last)
        except (ConfigError, files.Incomplete) as error:
            problem = error
        problems = [each for each in from_all_ranks(problem) if each]
        if not problems:
            return found
        if gaps := [each for each in problems if isinstance(each, files.Incomplete)]:
            say([f"Passing over the incomplete rescue checkpoint {folder}: {gaps[0]}."])
            continue
        raise ConfigError(
            f"cannot continue from the rescue checkpoint {folder}: {str(problems[0]).rstrip('.')}. "
            "Start once with the model, flags and tracker that it had, under any DP size, to make "
            f"it an ordinary checkpoint; or delete it, to go on from iteration {last}."
        )
    return None


def _changes(saved: dict[str, Any], names: tuple[str, ...]) -> str:
    now = {name: getattr(settings.get(), name, None) for name in names}
    changed = (name for name in names if saved.get(name, now[name]) != now[name])
    return ", ".join(f"{name} was {saved[name]} and is {now[name]}" for name in changed)


def _read(folder: Path, model: ModelState, last: int) -> Found:
    progress = files.read(folder / rescue.PROGRESS)
    if missing := set(progress["files"]) - {path.name for path in folder.iterdir()}:
        raise files.Incomplete(f"{min(missing)} is missing")
    if (follows := progress.get("follows", last)) != last:  # the run has gone another way since
        raise ConfigError(f"it follows iteration {follows}, and the last checkpoint is now {last}")
    if changes := _changes(progress["flags"], rescue.MODEL_FLAGS):
        raise ConfigError(changes)
    return Found(
        folder, progress, model.read(folder, progress["files"]), _streams(folder, progress)
    )


def _streams(folder: Path, progress: dict[str, Any]) -> dict[str, Any] | None:
    if _changes(progress["flags"], rescue.RANK_FLAGS):
        return None
    twins = rescue.own_twins()
    saved = files.read(folder / rescue.streams_file(twins))
    if saved["sizes"]["device"] != len(torch.cuda.get_rng_state()):
        return None
    return {"sizes": saved["sizes"], "packed": saved["states"][twins.index(dist.get_rank())]}


def load(found: Found, model: ModelState, scheduler: Any) -> None:
    from megatron.core.num_microbatches_calculator import update_num_microbatches
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    progress = found.progress
    model.load(found.model)
    scheduler.load_state_dict(progress["scheduler"])
    for name in rescue.COUNTERS:
        setattr(rescue.counters(), name, progress["counters"][name])
    update_num_microbatches(consumed_samples=rescue.counters().consumed_train_samples)
    say([f"Continuing from the rescue checkpoint {found.folder}."])
    if found.streams:
        get_cuda_rng_tracker().set_states(streams.restore(**found.streams))
    else:
        reseed(progress["iteration"])
        why = _changes(progress["flags"], rescue.RANK_FLAGS) or "it is from another kind of device"
        say([f"Random streams are reseeded, so dropout will differ: {why}."])
