"""What of a rank's arguments all ranks must share, as JSON data."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

#: A rank's place, what it logs or profiles, and how it reads its data.
_BY_NODE = re.compile(
    r"(local_|node_)?rank|master_(addr|port)|host|coordinator_host|\w+_port|external_gpu_device_\w+"
    r"|(wandb|one_logger|app_tag|otel|flight_recorder|profile|pytorch_profiler|nvtx)_\w+"
    r"|profile|use_pytorch_profiler|record_memory_history|logging_level|tensorboard_queue_size"
    r"|num_workers|persistent_workers|pin_memory|mmap_bin_files|num_dataset_builder_threads"
    r"|dist_ckpt_workers|empty_unused_memory_level|distributed_timeout_\w+"
)
#: Config files are compared by what they say, and no other path is compared.
_PATH = re.compile(
    r"\w+_(path|dir|file|filename|folder|root)|hccl_config|dist_train_config|mm_model"
)
#: Folders that all ranks read or write together.
_CHECKPOINTS = (
    "load",
    "save",
    "pretrained_checkpoint",
    "ckpt_convert_save",
    "dataloader_save",
    "non_persistent_global_ckpt_dir",
)
#: Files that list what `--data-path` would.
_LISTS = ("data_args_path", "per_split_data_args_path")
#: Files of which each node may have a copy, anywhere.
_COPIES = (
    *_LISTS,
    *(f"{split}data_path" for split in ("", "train_", "valid_", "test_")),
    *("vocab_file", "merge_file", "tokenizer_model", "heterogeneous_layers_config_path"),
)
_SAMPLED_BYTES = 2**16


def shared(name: str, value: Any, label: str) -> dict[str, Any]:
    """The settings that the argument `name` stands for. Errors call it `label`."""
    if name in _CHECKPOINTS:
        is_path = isinstance(value, str | os.PathLike)
        return {label: os.path.normpath(value) if is_path else plain(value)}
    if name in _COPIES:
        return dict(_copies(label, _items(name, value)))
    if _BY_NODE.fullmatch(name) or (_PATH.fullmatch(name) and not isinstance(value, bool)):
        return {}
    return {label: plain(value)}


def plain(value: Any) -> Any:
    """The same in every process, so without addresses or the order of a set."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, os.PathLike | range) or type(value).__name__ == "dtype":
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _items(name: str, value: Any) -> list[str]:
    if name in _LISTS and value:
        with suppress(OSError):  # Megatron says so, if this rank needs the file
            return re.findall(r'[^\s",:\[\]{}]+', Path(value).read_text(errors="replace"))
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value]) if item]


def _copies(label: str, items: list[str]) -> Iterator[tuple[str, Any]]:
    """A file counts by its content, and all else by its name: a node may lack a file."""
    yield f"the number of items in {label}", len(items)
    for number, item in enumerate(items, 1):
        subject = f"item {number} of {label}" if len(items) > 1 else label
        if content := _fingerprint(f"{item}.bin") or _fingerprint(item):
            yield f"the content of {subject}", content
        else:
            yield subject, Path(item).name


def _fingerprint(path: str) -> str | None:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            start = hashlib.sha256(file.read(_SAMPLED_BYTES)).hexdigest()[:8]
            return f"{os.path.getsize(path)} bytes, checksum {start}"
    return None
