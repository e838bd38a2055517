"""Which checkpoint a job starts from, going by its flags and by what its folders hold."""

import enum
import fnmatch
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mindspeed_ext.checkpoints import index, replacing, tracker
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.collectives import collective_error, from_all_ranks

#: What a job, its launcher or the file system leaves in `--save` that is no checkpoint.
_BY_PRODUCTS = (
    *("*.log", "*.out", "*.err", "progress.txt", "wandb", "events.out.tfevents.*"),
    *("lost+found", ".nfs*", "tmp*.probe", "rescue", "*Dataset-*"),
    *("wgrads", "dgrads", "params", "activations", "tokens_per_expert"),
    *(f"{name}.new" for name in (tracker.NAME, tracker.STATE_NAME)),
)


class Kind(enum.Enum):
    NOTHING = "no checkpoint"
    MEGATRON = "a checkpoint"
    RESCUE = "a rescue checkpoint"
    #: In an object store, or with Megatron's local checkpoint manager: Megatron finds it itself.
    EXTERNAL = "an external checkpoint"


@dataclass(frozen=True)
class Source:
    kind: Kind
    root: Path = Path()
    iteration: int = 0
    #: Converted weights, in `root/release`.
    release: bool = False
    #: Whether it gives initial weights, and the job starts at iteration 0.
    weights_only: bool = False
    #: Whether `--pretrained-checkpoint` names it.
    pretrained: bool = False

    @property
    def folder(self) -> Path:
        return self.root / "release" if self.release else tracker.folder(self.root, self.iteration)

    def __bool__(self) -> bool:
        return self.kind is not Kind.NOTHING

    def __str__(self) -> str:
        """Without the path, which may differ by node."""
        if self.kind in (Kind.NOTHING, Kind.EXTERNAL):
            return self.kind.value
        what = "release weights" if self.release else f"iteration {self.iteration}"
        return f"{what} of --pretrained-checkpoint" if self.pretrained else what


NOTHING = Source(Kind.NOTHING)


@dataclass(frozen=True)
class Request:
    """What the flags say about one folder."""

    root: Path
    #: `--ckpt-step`.
    step: int | None = None
    weights_only: bool = False
    #: The absolute paths, or prefixes of paths, that the job's other flags name.
    own_paths: tuple[str, ...] = ()


def find(request: Request) -> Source:
    """The checkpoint in the folder; NOTHING only if the folder is fit for a first run."""
    root = request.root
    replacing.recover([root])
    if request.step is not None and tracker.folder(root, request.step).is_dir():
        return Source(Kind.MEGATRON, root, request.step, weights_only=request.weights_only)
    if (tracked := tracker.latest(root)) is None:
        refuse_unknown(request, ("iter_*",) if tracker.in_first_save(root) else ())
        return NOTHING
    if tracked == tracker.RELEASE and request.step is None:
        return release(root)
    iteration = int(tracked) if request.step is None else request.step
    return Source(Kind.MEGATRON, root, iteration, weights_only=request.weights_only)


def release(root: Path) -> Source:
    return Source(Kind.MEGATRON, root, release=True, weights_only=True)


def require_agreement(found: dict[str, Source]) -> None:
    """On every rank. `found` is by sub-model; a job without them has one, named ""."""
    own = ", ".join(
        f"{source} for '{name}'" if name else str(source) for name, source in found.items()
    )
    first, *others = from_all_ranks(own)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise collective_error(
                f"rank 0 finds {first}, and rank {rank} finds {other}. "
                "Every rank must see the same checkpoint."
            )


def refuse_unknown(request: Request, expected: tuple[str, ...] = ()) -> None:
    """Starting afresh beside a checkpoint would waste the job, and might overwrite it.

    `expected` holds the patterns of further names that the folder may have.
    """
    root = request.root
    inside = os.path.join(os.path.abspath(root), "")
    own = tuple(path for path in request.own_paths if path.startswith(inside))
    try:
        if _is_missing(root):
            return
        unknown = next(_unknown_files(root, (*expected, *_BY_PRODUCTS), own), None)
    except OSError as error:
        raise ConfigError(f"cannot read the folder {root}: {error.strerror}") from None
    if unknown:
        raise ConfigError(_explain(root, unknown))


def _is_missing(path: Path) -> bool:
    """Raises where that cannot be told, as behind a locked folder or a broken link."""
    try:
        path.lstat()
    except FileNotFoundError:
        return _is_missing(path.parent) or bool(path.parent.stat())
    return False


def _unknown_files(folder: Path, known: tuple[str, ...], own: tuple[str, ...]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        is_known = any(fnmatch.fnmatchcase(path.name, pattern) for pattern in known)
        if is_known or os.path.abspath(path).startswith(own):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _unknown_files(path, _BY_PRODUCTS, own)
        else:
            yield path


def _explain(root: Path, unknown: Path) -> str:
    if (root / "config.json").exists() or any(root.glob("*.safetensors")):
        return (
            f"{root} is a Hugging Face model, which the training loop cannot load. "
            "mindspeed_ext.hf.load_weights reads it."
        )
    if (root / index.NAME).exists() or any(root.glob("mp_rank_*")):
        return (
            f"{root} is one iteration's folder. Name the folder above it, "
            "and choose the iteration with --ckpt-step."
        )
    if saved := [*root.glob("iter_*"), *root.glob("release")]:
        return lost_tracker(root, max(saved))
    return (
        f"{root} holds no checkpoint that this job can load, but it does hold {unknown}. "
        "A first run, from random weights, needs a missing or empty folder."
    )


def lost_tracker(root: Path, saved: Path) -> str:
    return (
        f"{root} holds {saved} but no {tracker.NAME}. To go on from it, write its iteration, or "
        '"release", to that file. A first run, from random weights, needs another folder.'
    )
