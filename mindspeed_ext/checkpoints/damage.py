"""Name the file that keeps an iteration's folder from loading."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from mindspeed_ext.checkpoints import index
from mindspeed_ext.errors import ConfigError

#: Megatron writes it last, in the `torch_dist` format.
CONFIG = "metadata.json"


def find(folder: Path) -> str | None:
    """The first fault, in words. Only sizes, the index and the ends of archives are read."""
    try:
        return next(_faults(folder), None)
    except (ConfigError, OSError) as error:
        return str(error)


def _faults(folder: Path) -> Iterator[str]:
    if not folder.is_dir():
        yield f"{folder} is missing"
    archives = sorted(folder.glob("mp_rank_*/*.pt")) + sorted(folder.glob("*.pt"))
    yield from (f"{path} is truncated" for path in archives if _is_cut(path))
    if (folder / CONFIG).exists():
        try:
            json.loads((folder / CONFIG).read_bytes())
        except ValueError:
            yield f"{folder / CONFIG} is truncated or damaged"
    if contents := index.read(folder):
        yield from _data_faults(folder, contents)
    elif any(folder.glob("*.distcp")) or not (archives or (folder / CONFIG).exists()):
        yield f"{folder / index.NAME} is missing: the save did not finish"


def _data_faults(folder: Path, contents: index.Index) -> Iterator[str]:
    for name, size in sorted(contents.sizes.items()):
        path = folder / name
        if not path.exists():
            yield f"{path} is missing"
        elif (found := path.stat().st_size) < size:
            yield f"{path} is truncated: it has {found:,} of {size:,} bytes"


def _is_cut(path: Path) -> bool:
    """`torch.save` writes a zip archive, whose directory comes last. Its old format has none."""
    with path.open("rb") as file:
        return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file)
