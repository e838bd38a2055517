"""What a distributed checkpoint holds, according to its `.metadata`."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import unpickling
from mindspeed_ext.errors import ConfigError

NAME = ".metadata"


@dataclass(frozen=True)
class Index:
    #: The global shape of each tensor, by key.
    shapes: dict[str, tuple[int, ...]]
    #: The keys of the pickled objects.
    objects: frozenset[str]
    #: The bytes that each data file must have, by name.
    sizes: dict[str, int]


def read(folder: str | Path) -> Index | None:
    """None if `folder` has no such file."""
    path = Path(folder, NAME)
    if not path.is_file():
        return None
    status = path.stat()
    return _read(path, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1)
def _read(path: Path, *version: int) -> Index:
    try:
        with path.open("rb") as file:
            return _summarise(unpickling.load(file))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"{path} is truncated or damaged: {error!r}") from None


def _summarise(metadata: Any) -> Index:
    entries = metadata.state_dict_metadata
    shapes = {key: tuple(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}
    sizes: dict[str, int] = {}
    for place in metadata.storage_data.values():
        name = str(place.relative_path)
        sizes[name] = max(sizes.get(name, 0), place.offset + place.length)
    return Index(shapes, frozenset(entries.keys() - shapes.keys()), sizes)
