"""One folder for each sub-model, and one record of the last iteration that all of them finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindspeed_ext.checkpoints import replacing, tracker
from mindspeed_ext.dist_train import state
from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.errors import ConfigError

TRACKER = tracker.NAME


def folder(root: str | Path, name: str, iteration: int) -> Path:
    return tracker.folder(Path(root, name), iteration)


def own_records(root: str | Path, config: Config) -> dict[str, str]:
    """What each sub-model's own tracker says: an iteration, or "release" for converted weights."""
    trackers = {model.name: Path(root, model.name, TRACKER) for model in config.models}
    return {name: path.read_text().strip() for name, path in trackers.items() if path.is_file()}


def finished(root: str | Path, config: Config, iteration: int | None = None) -> int | None:
    """`iteration`, or else the last finished one, having checked that every sub-model has it."""
    replacing.recover([Path(root, model.name) for model in config.models])
    if iteration is None and (iteration := tracker.read(root)) is None:
        own = own_records(root, config)
        if len(own) == len(config.models) and all(map(str.isdigit, own.values())):
            tracker.refuse_lost(Path(root), [folder(root, n, int(i)) for n, i in own.items()])
        return None
    for model in config.models:
        if not (path := folder(root, model.name, iteration)).is_dir():
            raise model.error(f"its checkpoint {path} is missing")
    return iteration


@contextmanager
def saving(root: str | Path, iteration: int) -> Iterator[Path]:
    """On every rank: gives the sub-model's folder, with the sub-model as the whole world.

    The iteration counts as saved once every rank has left the block. If it was saved before, the
    folder is a draft, and all sub-models' drafts then replace their earlier versions together.
    """
    import torch.distributed as dist

    here = state.require_session()
    folders = [folder(root, model.name, iteration) for model in here.placement.config.models]
    tracker.prepare(Path(root), here.rank == 0)
    replacing.begin(folders)
    try:
        path = Path(replacing.redirect(folder(root, here.model.name, iteration)))
        path.mkdir(parents=True, exist_ok=True)
        with state.alone():
            yield path
    finally:
        replacing.end(folders)
    dist.barrier()
    if here.rank == 0:
        replacing.publish(folders)
        tracker.write(Path(root, TRACKER), str(iteration).encode())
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
