"""One folder for each sub-model, and one record of the last iteration that all of them finished."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindspeed_ext.checkpoints import matching, replacing, sources, tracker
from mindspeed_ext.checkpoints.sources import Kind, Request, Source
from mindspeed_ext.dist_train import state
from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.collectives import failing_together


def folder(root: str | Path, name: str, iteration: int) -> Path:
    return tracker.folder(Path(root, name), iteration)


def find(request: Request, config: Config) -> dict[str, Source]:
    """By sub-model: one iteration that all go on from, or else the initial weights of each."""
    root = request.root
    replacing.recover([root / model.name for model in config.models])
    last = tracker.read(root)
    iteration = last if request.step is None else request.step
    exists = last is not None or any(root.glob(f"*/{tracker.folder('', iteration or 0)}"))
    if iteration is not None and exists and not request.weights_only:
        return _whole_run(root, config, iteration)
    if last is None:
        sources.refuse_unknown(request, tuple(model.name for model in config.models))
    found = {model.name: _initial(request, model.name, last) for model in config.models}
    trained = [source.folder for source in found.values() if source and not source.release]
    if trained and not request.weights_only and not any(s.release for s in found.values()):
        advice = "To take the weights alone, pass --finetune"
        if absent := [f"'{name}'" for name, source in found.items() if not source]:
            advice += f"; {' and '.join(absent)} would then start from random weights"
        raise ConfigError(f"{sources.lost_tracker(root, trained[0])} {advice}.")
    return found


def _whole_run(root: Path, config: Config, iteration: int) -> dict[str, Source]:
    for model in config.models:
        if not (path := folder(root, model.name, iteration)).is_dir():
            raise model.error(f"its checkpoint {path} is missing")
    return {m.name: Source(Kind.MEGATRON, root / m.name, iteration) for m in config.models}


def _initial(request: Request, name: str, last: int | None) -> Source:
    """A sub-model moves its own tracker before the others have finished, so the top one wins."""
    own = dataclasses.replace(request, root=request.root / name, weights_only=True)
    if tracker.in_first_save(request.root):
        if (converted := sources.release(own.root)).folder.is_dir():
            return converted
        sources.refuse_unknown(own, ("iter_*", tracker.NAME, tracker.STATE_NAME))
        return sources.NOTHING
    if own.step is not None and tracker.latest(own.root) == tracker.RELEASE:
        return sources.release(own.root)
    found = sources.find(own)
    is_ahead = own.step is None and last is not None and found.iteration > last
    if is_ahead and tracker.folder(own.root, last or 0).is_dir():
        return dataclasses.replace(found, iteration=last or 0)
    return found


def check(found: dict[str, Source], config: Config, save: Path | None, strict: bool) -> None:
    """Refuse sources that leave a sub-model out, or that saving into `save` would overwrite."""
    runs = {source.root.parent for source in found.values() if source}
    for model in config.models if runs else ():
        source = found[model.name]
        if not source and model.forward_only:
            raise model.error(f"it is frozen, and {min(runs) / model.name} holds no checkpoint")
        is_initial = source and source.weights_only and not source.release
        if is_initial and save and source.root.parent.resolve() == save.resolve():
            raise model.error(
                f"the job starts at iteration 0 from {source.folder}, and would overwrite it. "
                "Give --save another folder."
            )
    for run in sorted(run for run in runs if strict and tracker.read(run) is not None):
        name = tracker.folder("", tracker.read(run) or 0)
        saved = {path.parent.name for path in run.glob(f"*/{name}")}
        if absent := [key for key, source in found.items() if not source]:
            raise ConfigError(f"{run} lacks the sub-model '{absent[0]}'. {matching.TO_KEEP_RANDOM}")
        if unused := saved - found.keys():
            raise ConfigError(
                f"the job lacks the sub-model {run / min(unused)}. {matching.TO_DROP}"
            )


@contextmanager
def saving(root: str | Path, iteration: int) -> Iterator[Path]:
    """On every rank: gives the sub-model's folder, with the sub-model as the whole world.

    The iteration counts as saved once every rank has left the block. If it was saved before, the
    folder is a draft, and all sub-models' drafts then replace their earlier versions together.
    """
    import torch.distributed as dist

    session = state.require_session()
    names = [model.name for model in session.placement.config.models]
    folders = [folder(root, name, iteration) for name in names]
    tracker.prepare(Path(root), session.rank == 0, names)
    replacing.begin(folders)
    try:
        path = Path(replacing.redirect(folder(root, session.model.name, iteration)))
        path.mkdir(parents=True, exist_ok=True)
        with state.as_default_group():
            yield path
    finally:
        replacing.end(folders)
    dist.barrier()
    if session.rank == 0:
        replacing.publish(folders)
        tracker.write(Path(root, tracker.NAME), str(iteration).encode())
    dist.barrier()


@contextmanager
def loading(root: str | Path) -> Iterator[Path]:
    """Like `saving`, for the last iteration that counts as saved."""
    session = state.require_session()
    with failing_together():
        if tracker.read(root) is None:
            raise ConfigError(f"{root} holds no finished checkpoint: it has no {tracker.NAME}")
        found = find(Request(Path(root)), session.placement.config)
    sources.require_agreement(found)
    with state.as_default_group():
        yield found[session.model.name].folder
