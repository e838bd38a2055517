"""What a distributed checkpoint holds, read from its `.metadata` without running any of it."""

import functools
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_ext.errors import ConfigError

NAME = ".metadata"


@dataclass(frozen=True)
class Index:
    #: The global shape of each tensor, by key.
    shapes: dict[str, tuple[int, ...]]
    #: The bytes that each data file must have, by name.
    sizes: dict[str, int]


class _Record:
    """Stands in for every class and function that the file names, and keeps what it is given."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """No mapping that matters here is of a class of its own."""


class _InertReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Record", (_Record,), {})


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
            return _summarise(_InertReader(file).load().state)
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"{path} is truncated or damaged: {error!r}") from None


def _summarise(metadata: dict[str, Any]) -> Index:
    entries = {key: entry.state or {} for key, entry in metadata["state_dict_metadata"].items()}
    shapes = {key: tuple(e["size"].args[0]) for key, e in entries.items() if "size" in e}
    sizes: dict[str, int] = {}
    for place in (entry.state for entry in metadata["storage_data"].values()):
        name = place["relative_path"]
        sizes[name] = max(sizes.get(name, 0), place["offset"] + place["length"])
    return Index(shapes, sizes)
