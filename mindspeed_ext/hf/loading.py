"""Fill a model from safetensors files. Each rank reads its own slices and no others."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf import architecture, names, parts, ranks, source
from mindspeed_ext.patches.chunks import is_fully_sharded

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
#: Rows that a rank compares at a time.
_BLOCK = 1024
#: These leave the weights' meaning alone, so a run may change them.
_FREE = (
    "layernorm_epsilon",
    "softmax_scale",
    "window_size",
    "window_attn_skip_freq",
    "moe_router_topk",
)


def load_weights(model: Any, weights: source.Location, strict: bool = True) -> None:
    """Load a folder or a hub model into GPTModel chunks. Call it on every rank.

    If the files do not fit the model, every rank raises ConfigError and no weight has changed.
    Without `strict`, they may hold tensors that the model has no place for.
    """
    what, own_head = f"cannot load {weights}", has_own_head(weights)
    found, padding, unread = ranks.together(what, lambda: _find(model, weights, own_head))
    if strict and (unused := set.intersection(*ranks.gather(unread))):
        raise ConfigError(
            f"{what}: the model lacks {len(unused)} of its tensors, such as {min(unused)}. "
            "To drop them, call load_weights with strict=False."
        )

    def copy() -> None:
        for part, tensor, index in found:
            part.write(tensor[index])
        for rows in padding:
            rows.zero_()

    ranks.together(what, copy)


def has_own_head(weights: source.Location) -> bool:
    """On every rank. transformers keeps an `lm_head` that differs, whatever the config says."""

    def differs() -> bool:
        folder = source.folder_of(weights, weights=True)
        if not source.read_config(folder).tie_word_embeddings:
            return True
        tensors = _open(folder)
        if not tensors.keys() >= {names.EMBEDDING, names.HEAD}:
            return False
        embedding, head = tensors[names.EMBEDDING], tensors[names.HEAD]
        if embedding.get_shape() != head.get_shape():
            return True
        rank, size, rows = ranks.group().rank(), ranks.group().size(), head.get_shape()[0]
        starts = range(rank * _BLOCK, rows, size * _BLOCK)
        blocks = (slice(at, min(at + _BLOCK, rows)) for at in starts)
        return any(not torch.equal(embedding[at].float(), head[at].float()) for at in blocks)

    return any(ranks.gather(ranks.together(f"cannot load {weights}", differs)))


def _find(
    model: Any, weights: source.Location, own_head: bool
) -> tuple[list[tuple[parts.Part, Any, Any]], list[torch.Tensor], set[str]]:
    """Each part with its tensor and index, the padding, and the names that this rank leaves."""
    chunks = parts.chunks_of(model)
    if any(map(is_fully_sharded, chunks)):
        raise ConfigError("load the weights before wrapping the model for --zero-stage 2")
    folder = source.folder_of(weights, weights=True)
    config = source.load_config(source.read_config(folder))
    architecture.require_match(chunks[0].config, config, "its config.json", but=_FREE)
    if chunks[0].share_embeddings_and_output_weights and own_head:
        raise ConfigError("the model ties its embeddings, which would discard lm_head")
    tensors = _open(folder)
    shared = tensors.get(names.EMBEDDING, tensors.get(names.HEAD))
    if not own_head and shared is not None:
        tensors |= {names.EMBEDDING: shared, names.HEAD: shared}
    mine, padding = parts.split(chunks, config)
    found = [(part, *_locate(tensors, part.box, config)) for part in mine]
    read = {id(tensor) for _, tensor, _ in found}
    unread = {name for name, tensor in tensors.items() if id(tensor) not in read}
    return found, padding, {name for name in unread if not name.endswith("inv_freq")}


def _open(folder: Path) -> dict[str, Any]:
    """Each tensor by name, mapped but not read."""
    if (folder / SINGLE).is_file():
        files = {SINGLE}
    elif (folder / INDEX).is_file():
        with source.explained(f"cannot read {INDEX}"):
            files = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    else:
        raise ConfigError(f"it has no {SINGLE} or {INDEX}; pickled weights are never read")
    tensors: dict[str, Any] = {}
    for name in sorted(files):
        if Path(name).name != name:
            raise ConfigError(f"{INDEX} names {name!r}, which is outside the folder")
        with source.explained(f"cannot read {name}"):
            file = source.require("safetensors").safe_open(folder / name, framework="pt")
        tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def _locate(tensors: dict[str, Any], box: parts.Box, config: Any) -> tuple[Any, tuple[Any, ...]]:
    name, shape, index = box.name, box.whole, box.slices
    if name not in tensors:
        name, shape, index = _stacked(box, config)
    if name not in tensors:
        raise ConfigError(f"it lacks {box.name}")
    tensor = tensors[name]
    if tuple(tensor.get_shape()) != shape:
        raise ConfigError(f"{name} has shape {tensor.get_shape()}, not {list(shape)}")
    if tensor.get_dtype() not in _FLOATS:
        raise ConfigError(f"{name} is {tensor.get_dtype()}; quantized weights are not supported")
    return tensor, index


def _stacked(box: parts.Box, config: Any) -> tuple[str, tuple[int, ...], tuple[Any, ...]]:
    """Where the box is in transformers 5's own format, which has one tensor for all experts."""
    name = box.name.replace("block_sparse_moe", "mlp")
    if not (match := _EXPERT.fullmatch(name)):
        return name, box.whole, box.slices
    kind = (names.PROJECTIONS + names.MIXTRAL_PROJECTIONS).index(match[3]) % 3
    experts = getattr(config, "num_experts", None) or config.num_local_experts
    expert, (height, width), (rows, columns) = int(match[2]), box.whole, box.slices
    if kind == 2:
        return f"{match[1]}.down_proj", (experts, height, width), (expert, rows, columns)
    rows = slice(kind * height + rows.start, kind * height + rows.stop)
    return f"{match[1]}.gate_up_proj", (experts, 2 * height, width), (expert, rows, columns)
