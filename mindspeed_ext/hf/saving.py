"""Write a folder that transformers loads. Ranks write files in parallel; it appears complete."""

import functools
import itertools
import json
import math
import os
import shutil
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import ranks, source
from mindspeed_ext.hf.exporting import Export
from mindspeed_ext.hf.loading import INDEX, SINGLE

#: For each rank that writes, the tensors of each of its files.
FilePlan = dict[int, list[list[str]]]


def save_pretrained(
    model: Any,
    folder: source.Location,
    *,
    config: Any = None,
    tokenizer: Any = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int = 2**31,
) -> None:
    """Save to `folder`, which must be new or empty, and the same for all ranks. Call it on each.

    The tokenizer's files are copied from where the config came from, unless `tokenizer` is given.
    `config` is for a model that `build_model` did not make.
    """
    what = f"cannot save to {folder}"
    target = ranks.together(what, lambda: _check(folder, max_shard_size))
    export = Export(model, config, dtype)
    plan = _plan(export, max_shard_size)
    draft = ranks.gather(target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial"))[0]
    leads = ranks.is_leader()
    try:
        ranks.together(what, lambda: _start(draft, export, plan, tokenizer) if leads else None)
        ranks.together(what, lambda: _require_shared(draft, target))
        _write_weights(what, draft, export, plan)
        ranks.together(what, lambda: _publish(draft, target) if leads else None)
    finally:
        if leads:
            shutil.rmtree(draft, ignore_errors=True)


def _check(folder: source.Location, max_shard_size: int) -> Path:
    if not isinstance(max_shard_size, int) or max_shard_size < 1:
        raise ConfigError(f"max_shard_size is {max_shard_size!r}, not a positive number of bytes")
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError("it exists, and is not an empty folder")
    if target == Path.cwd() or os.path.ismount(target):
        raise ConfigError("it is the current folder or a mount point; name a new folder inside it")
    return target


def _require_shared(draft: Path, target: Path) -> None:
    if not (draft.is_dir() and draft.name.startswith(f".{target.name}.")):
        raise ConfigError("all ranks must name one folder, on a file system that they share")


def _size(export: Export, name: str) -> int:
    return math.prod(export.shape(name)) * export.dtype.itemsize


def _plan(export: Export, max_shard_size: int) -> FilePlan:
    """Give each tensor, largest first, to the least busy of the ranks that hold part of it."""
    plan: FilePlan = {}
    load: dict[int, int] = defaultdict(int)
    room: dict[int, int] = defaultdict(int)
    for name in sorted(export.holders, key=lambda name: -_size(export, name)):
        owner, size = min(export.holders[name].values(), key=load.__getitem__), _size(export, name)
        if size > room[owner]:
            plan.setdefault(owner, []).append([])
            room[owner] = max_shard_size
        plan[owner][-1].append(name)
        load[owner] += size
        room[owner] -= size
    return plan


def _file_names(plan: FilePlan) -> dict[str, str]:
    """By tensor."""
    files = [names for owned in plan.values() for names in owned]
    pattern = SINGLE if len(files) == 1 else f"model-{{:05d}}-of-{len(files):05d}.safetensors"
    return {name: pattern.format(n) for n, names in enumerate(files, 1) for name in names}


def _start(draft: Path, export: Export, plan: FilePlan, tokenizer: Any) -> None:
    """Write all but the weights."""
    draft.mkdir(parents=True)
    config, dtype = export.config, str(export.dtype).removeprefix("torch.")
    values = source.portable(config) | {"dtype": dtype, "torch_dtype": dtype}
    values["architectures"] = [source.ARCHITECTURES[config.model_type]]
    values.pop("_name_or_path", None)
    documents = {"config.json": values}
    if SINGLE not in (files := _file_names(plan)).values():
        total = sum(_size(export, name) for name in files)
        documents[INDEX] = {"metadata": {"total_size": total}, "weight_map": files}
    for name, document in documents.items():
        (draft / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
    if origin := source.origin(config):
        patterns = source.OTHER_FILES + (source.TOKENIZER_FILES if tokenizer is None else ())
        _copy(origin, draft, patterns)
    if isinstance(tokenizer, str | os.PathLike):
        _copy(source.tokenizer_folder(tokenizer), draft, source.TOKENIZER_FILES)
    elif tokenizer is not None:
        tokenizer.save_pretrained(draft)
    for path in draft.rglob("*"):
        _flush(path)


def _copy(origin: Path, draft: Path, patterns: tuple[str, ...]) -> None:
    for path in itertools.chain.from_iterable(map(origin.glob, patterns)):
        (copy := draft / path.relative_to(origin)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _write_weights(what: str, draft: Path, export: Export, plan: FilePlan) -> None:
    """In each round, every rank with a file left collects it, and then all of them write."""
    file_names = _file_names(plan)
    for files in itertools.zip_longest(*plan.values(), fillvalue=()):
        tensors = {}
        for owner, names in zip(plan, files, strict=True):
            for name in names:
                if (tensor := export.on_one_rank(name, owner)) is not None:
                    tensors[name] = tensor
        ranks.together(what, functools.partial(_write_file, draft, file_names, tensors))


def _write_file(draft: Path, file_names: dict[str, str], tensors: dict[str, torch.Tensor]) -> None:
    if tensors:
        path = draft / file_names[next(iter(tensors))]
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        source.require("safetensors.torch").save_file(on_host, path, {"format": "pt"})
        shutil.copymode(draft / "config.json", path)  # safetensors ignores the umask
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(draft: Path, target: Path) -> None:
    """Renaming fails, and harms nothing, if the target has gained a file meanwhile."""
    _flush(draft)
    draft.rename(target)
    _flush(target.parent)
