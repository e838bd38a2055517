"""One folder for each sub-model, and one record of the last iteration that all of them finished."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindspeed_ext.dist_train import state
from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.errors import ConfigError

TRACKER = "latest_checkpointed_iteration.txt"


def folder(root: str | Path, name: str, iteration: int) -> Path:
    return Path(root, name, f"iter_{iteration:07d}")


def own_records(root: str | Path, config: Config) -> dict[str, str]:
    """What each sub-model's own tracker says: an iteration, or "release" for converted weights."""
    trackers = {model.name: Path(root, model.name, TRACKER) for model in config.models}
    return {name: path.read_text().strip() for name, path in trackers.items() if path.is_file()}


def finished(root: str | Path, config: Config, iteration: int | None = None) -> int | None:
    """`iteration`, or else the last finished one, having checked that every sub-model has it."""
    tracker = Path(root, TRACKER)
    if iteration is None:
        if not tracker.exists():
            return None
        try:
            iteration = int(tracker.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"{tracker} should hold an iteration number: {error}") from None
    for model in config.models:
        if not (path := folder(root, model.name, iteration)).is_dir():
            raise model.error(f"its checkpoint {path} is missing")
    return iteration


@contextmanager
def saving(root: str | Path, iteration: int) -> Iterator[Path]:
    """On every rank: gives the sub-model's folder, with the sub-model as the whole world.

    The iteration counts as saved once every rank has left the block.
    """
    import torch.distributed as dist

    here = state.require_session()
    path = folder(root, here.model.name, iteration)
    path.mkdir(parents=True, exist_ok=True)
    with state.alone():
        yield path
    dist.barrier()
    if here.rank == 0:
        draft = Path(root, TRACKER + ".new")
        with draft.open("w") as file:
            file.write(str(iteration))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(Path(root, TRACKER))
    dist.barrier()


@contextmanager
def loading(root: str | Path) -> Iterator[Path]:
    """Like `saving`, for the last iteration that counts as saved."""
    here = state.require_session()
    iteration = finished(root, here.placement.config)
    if iteration is None:
        raise ConfigError(f"{root} holds no finished checkpoint: it has no {TRACKER}")
    with state.alone():
        yield folder(root, here.model.name, iteration)
