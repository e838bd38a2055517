"""`save_checkpoint`, step by step. A kill or a full disk at any moment loses no earlier save."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import replacing, tracker
from mindspeed_ext.dist_train import checkpoints as sub_models
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints import rng_state
from mindspeed_ext.patches.checkpoints.context import MODULE, is_wanted, policy
from mindspeed_ext.patches.dist_train import colocated
from mindspeed_ext.patches.high_availability import training as high_availability
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import swapped
from mindspeed_ext.utils.collectives import failing_together
from mindspeed_ext.utils.flags import flag

PATCHES = PatchSet()
#: The folders that this process has saved to.
_saved: set[Path] = set()


@dataclass(frozen=True)
class Save:
    #: The arguments of `save_checkpoint`.
    given: dict[str, Any]

    @property
    def iteration(self) -> int:
        return int(self.given["iteration"])

    @property
    def format(self) -> str:
        return str(self.given.get("ckpt_format") or policy().ckpt_format)

    @property
    def folder(self) -> Path | None:
        """That of the sub-model in use, if this is an ordinary iteration on a file system."""
        root = self.given.get("save") or policy().save
        is_special = self.given["non_persistent_ckpt"] or self.given.get("release")
        if not root or "://" in str(root) or is_special:
            return None
        return tracker.folder(root, self.iteration)


@PATCHES.wrap(
    f"{MODULE}.save_checkpoint",
    reason="Megatron writes over the last checkpoint, keeps one replica's RNG state, and knows "
    "nothing of sub-models.",
)
def save_checkpoint(original: Call, *args: Any, **kwargs: Any) -> Any:
    save = Save(bind(original, args, kwargs).arguments)
    if not (save.given.get("save") or policy().save or save.given["non_persistent_ckpt"]):
        raise ConfigError(
            "Megatron wants to save, as it does before it stops on a NaN or Inf result (see the "
            "log above), and no --save is given."
        )
    with high_availability.guarding_save(save.iteration), _in_drafts(save), _expecting_own_files():
        for given in _each_sub_model(save):
            if save.folder and is_wanted("save_rng"):
                rng_state.save_own(save.folder, save.format)
            result = original(**given)  # which commits the drafts as it moves its tracker
    return result


@contextmanager
def _in_drafts(save: Save) -> Iterator[None]:
    """An iteration that has a folder already is written beside it, and then swapped in."""
    from megatron.training.async_utils import maybe_finalize_async_save

    folder = save.folder
    if state.is_running():
        world = swapped(settings.get(), world_size=len(state.require_session().ranks))
        with sub_models.saving(os.path.dirname(policy().save), save.iteration), world:
            yield
    elif folder is None or not dist.is_initialized():
        yield
    else:
        if folder in _saved:
            maybe_finalize_async_save(blocking=True)
        _saved.add(folder)
        first = dist.get_rank() == 0
        tracker.prepare(folder.parent, first)
        replacing.begin([folder])
        try:
            yield
        finally:
            if not (first and policy().async_save):  # which goes on until it moves the tracker
                replacing.end([folder])


def _each_sub_model(save: Save) -> Iterator[dict[str, Any]]:
    """Megatron's arguments for each model on this rank, with its groups in use."""
    if not state.is_running():
        yield save.given
        return
    for name, given in colocated.saves(save.given):
        with state.use(name):
            yield given


@contextmanager
def _expecting_own_files() -> Iterator[None]:
    """Megatron takes any file in a new folder, ours too, for the remains of a corrupt save."""

    def is_other(record: logging.LogRecord) -> bool:
        return "Overwriting old incomplete" not in str(record.msg)

    logger = logging.getLogger("megatron.core.dist_checkpointing.serialization")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


@PATCHES.wrap(
    "megatron.training.training.setup_model_and_optimizer",
    reason="A folder that cannot be written would be found only at the first save.",
    order=1,  # once for all sub-models
)
def try_writing_first(original: Call, *args: Any, **kwargs: Any) -> Any:
    flags, names = settings.get(), ["ckpt_convert_save"]
    if not flags.skip_train:
        names += ["save", "non_persistent_global_ckpt_dir"]
    folders = {name: getattr(policy(), name) for name in names}
    folders["dataloader_save"] = getattr(flags, "dataloader_save", None)
    with failing_together():
        for name, folder in folders.items():
            if folder and "://" not in str(folder):
                _try_writing(flag(name), Path(folder))
        if state.is_on() and folders.get("save"):
            _try_writing("--save", Path(folders["save"]).parent)
    return original(*args, **kwargs)


def _try_writing(option: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0, suffix=".probe") as file:
            file.write(b"0")
    except OSError as error:
        raise ConfigError(f"{option}: cannot write to {folder}: {error.strerror}") from None
