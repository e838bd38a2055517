"""Continue from the newest complete rescue checkpoint, if no ordinary one is as new."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.checkpoints import rng_state
from mindspeed_ext.checkpoints.sources import Kind, Source
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.high_availability import files
from mindspeed_ext.patches.checkpoints.context import Load, counters
from mindspeed_ext.patches.high_availability import rescue
from mindspeed_ext.patches.high_availability.model_state import ModelState
from mindspeed_ext.utils import flags
from mindspeed_ext.utils.collectives import from_all_ranks
from mindspeed_ext.utils.log import say


@dataclass(frozen=True)
class Found:
    progress: dict[str, Any]
    model: ModelState
    saved: dict[str, Any]
    #: None where they belong to other ranks or another kind of device.
    rng_states: dict[str, Any] | None


def prefer_if_newer(load: Load) -> None:
    """On every rank, with or without the flag: each reads its part, or all pass the folder over."""
    root, source = load.option("load_dir"), load.source
    is_chosen = source.kind is Kind.EXTERNAL or load.option("ckpt_step") is not None
    if not root or is_chosen or state.is_on():
        return
    last = 0 if source.pretrained else source.iteration
    seen = from_all_ranks(files.newer_than(root, last))
    folders = next(filter(None, seen), [])
    if folders and not _takes_whole_state(load):
        _pass_over(load, folders[0])
        return
    for folder in folders:
        folder = files.root(root) / folder.parent.name / folder.name
        problem = None
        try:
            load.rescued = _read(load, folder, last)
        except (ConfigError, files.Incomplete) as error:
            problem = error
        problems = [each for each in from_all_ranks(problem) if each]
        if not problems:
            load.source = Source(Kind.RESCUE, folder.parent, files.iteration_of(folder))
            return
        load.rescued = None
        if not all(seen):
            raise ConfigError(f"rank {seen.index([])} does not see the rescue checkpoint {folder}")
        if gaps := [each for each in problems if isinstance(each, files.Incomplete)]:
            say(f"Passing over the unusable rescue checkpoint {folder}: {gaps[0]}.")
            continue
        raise ConfigError(
            f"cannot continue from the rescue checkpoint {folder}: {str(problems[0]).rstrip('.')}. "
            "Start once with the model, flags and tracker that it had, under any DP size, to make "
            f"it an ordinary checkpoint; or delete it, to go on from iteration {last}."
        )


def _takes_whole_state(load: Load) -> bool:
    wanted = load.sets_progress and load.wants_optimizer and not load.option("finetune")
    has_own_form = load.option("ckpt_format") not in ("torch", "torch_dist")
    return wanted and not has_own_form


def _pass_over(load: Load, folder: Path) -> None:
    what = f"Only a full resume reads the rescue checkpoint {folder}"
    if not load.source or load.source.pretrained:
        raise ConfigError(
            f"{what}. Start once with --enable-high-availability to make it an ordinary one."
        )
    say(f"{what}, so this job takes {load.source}.")


def _changes(load: Load, saved: dict[str, Any], names: tuple[str, ...]) -> str:
    """Without the flag, a job has no replica count to differ in."""
    ignored = () if load.flags.enable_high_availability else ("optimizer_replica_num",)
    return flags.differences(saved, vars(load.flags), {n: n for n in names if n not in ignored})


def _read(load: Load, folder: Path, last: int) -> Found:
    progress = files.read(folder / rescue.PROGRESS)
    if missing := set(progress["files"]) - {path.name for path in folder.iterdir()}:
        raise files.Incomplete(f"{min(missing)} is missing")
    if (follows := progress.get("follows", last)) != last:  # the run has gone another way since
        raise ConfigError(f"it follows iteration {follows}, and the last checkpoint is now {last}")
    if changes := _changes(load, progress["flags"], rescue.MODEL_FLAGS):
        raise ConfigError(changes)
    model = ModelState(load.model, load.optimizer)
    saved = model.read(folder, progress["files"])
    return Found(progress, model, saved, _rng_states(load, folder, progress["flags"]))


def _rng_states(load: Load, folder: Path, saved_flags: dict[str, Any]) -> dict[str, Any] | None:
    if _changes(load, saved_flags, rescue.RANK_FLAGS):
        return None
    peers = rescue.replica_peers(saved_flags["optimizer_replica_num"])
    saved = files.read(folder / rescue.rng_file(peers))
    if saved["sizes"]["device"] != len(torch.cuda.get_rng_state()):
        return None
    return {"sizes": saved["sizes"], "packed": saved["states"][peers.index(dist.get_rank())]}


def read(load: Load) -> None:
    """Give the job what `prefer_if_newer` found."""
    from megatron.core.num_microbatches_calculator import update_num_microbatches
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    found: Found = load.rescued
    progress = found.progress
    found.model.load(found.saved)
    load.scheduler.load_state_dict(progress["scheduler"])
    load.common = {"args": Namespace(**progress["flags"])}
    load.iteration, load.flops = progress["iteration"], progress["flops"]
    for name in rescue.COUNTERS:
        setattr(counters(), name, progress["counters"][name])
    update_num_microbatches(consumed_samples=counters().consumed_train_samples)
    say(f"Continuing from the rescue checkpoint {load.source.folder}.")
    if not load.option("load_rng"):
        return
    if found.rng_states:
        get_cuda_rng_tracker().set_states(rng_state.restore(**found.rng_states))
    else:
        changes = _changes(load, progress["flags"], rescue.RANK_FLAGS)
        load.reseed_because = changes or "it is from another kind of device"
