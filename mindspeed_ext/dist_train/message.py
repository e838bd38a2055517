"""What a stage's output looks like, in a form that can travel ahead of it."""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mindspeed_ext.dist_train.output import Output
from mindspeed_ext.dist_train.placement import Side
from mindspeed_ext.errors import ConfigError


class Leaf(NamedTuple):
    """One tensor of one replica, with its sequence whole. See `Output` for the fields."""

    dtype: str
    shape: tuple[int, ...]
    needs_gradient: bool
    batch_dim: int | None = None  # None between the stages of one sub-model: it goes as it is
    counts: tuple[int, ...] | None = None
    sequence_dim: int = 0
    split: tuple[str, ...] = ()
    deliver: tuple[str, ...] = ()
    pad: bool = False

    @property
    def torch_dtype(self) -> Any:
        return getattr(torch, self.dtype)


class Header(NamedTuple):
    #: The replica's micro-batch size.
    samples: int
    #: Nested (kind, keys, children), with None for each leaf.
    tree: Any
    leaves: tuple[Leaf | None, ...]


@functools.lru_cache(maxsize=256)
def encode(header: Header) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode()


@functools.lru_cache(maxsize=256)
def decode(data: bytes) -> Header:
    samples, tree, leaves = _tuples(json.loads(data))
    return Header(samples, tree, tuple(leaf and Leaf(*leaf) for leaf in leaves))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def flatten(value: Any, leaves: list[Any]) -> Any:
    """The tree of `value`; its leaves are appended to `leaves`."""
    if isinstance(value, dict):
        if not all(isinstance(key, str | int) for key in value):
            raise ConfigError(f"an output's keys must be text or integers, not {list(value)}")
        keys = tuple(sorted(value, key=repr))
        return "dict", keys, tuple(flatten(value[key], leaves) for key in keys)
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, (), tuple(flatten(item, leaves) for item in value)
    if not (value is None or isinstance(value, torch.Tensor | Output)):
        raise ConfigError(
            f"an output holds tensors or None, in lists and dicts, not a {type(value).__name__}"
        )
    leaves.append(value)
    return None


def unflatten(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys, children = tree
    items = [unflatten(child, leaves) for child in children]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return items if kind == "list" else tuple(items)


def as_it_is(tensor: torch.Tensor, gradients: bool) -> Leaf:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Leaf(dtype, tuple(tensor.shape), gradients and tensor.requires_grad)


def described(output: Output, samples: int, source: Side, target: Side, gradients: bool) -> Leaf:
    """Check `output` against the two layouts."""
    leaf, shape = as_it_is(output.tensor, gradients), list(output.tensor.shape)
    batch_dim = _dimension("batch_dim", output.batch_dim, shape)
    sequence_dim = _dimension("sequence_dim", output.sequence_dim, shape)
    split, deliver = _axes("split", output.split), _axes("deliver", output.deliver)
    shape[sequence_dim] *= _shards(source, split)
    for side, axes in ((source, split), (target, deliver)):
        chunks = _shards(side, axes)
        if "cp" in axes and side.cp > 1 and chunks // side.cp % 2:
            chunks *= 2  # two for each CP rank
        if shape[sequence_dim] % chunks:
            raise ConfigError(
                f"a sequence of {shape[sequence_dim]} cannot be cut by {' and '.join(axes)}: "
                f"CP {side.cp} and TP {side.tp} need a multiple of {chunks}"
            )
    if deliver and (output.pad or sequence_dim == batch_dim):
        raise ConfigError("deliver needs a sequence_dim of its own, and cannot go with pad")
    counts = None if output.counts is None else tuple(map(int, output.counts))
    _check_samples(counts, samples, batch_dim, shape)
    described = batch_dim, counts, sequence_dim, split, deliver, bool(output.pad)
    return Leaf(leaf.dtype, tuple(shape), leaf.needs_gradient, *described)


def _dimension(name: str, dim: int, shape: list[int]) -> int:
    if not -len(shape) <= dim < len(shape):
        raise ConfigError(f"{name} is {dim}, but the tensor has shape {shape}")
    return dim % len(shape)


def _axes(name: str, axes: Any) -> tuple[str, ...]:
    axes = (axes,) if isinstance(axes, str) else tuple(axes)
    if not set(axes) <= {"cp", "sp"}:
        raise ConfigError(f"{name} takes 'cp' and 'sp', not {axes}")
    return tuple(sorted(set(axes)))


def _shards(side: Side, axes: tuple[str, ...]) -> int:
    return (side.cp if "cp" in axes else 1) * (side.tp if "sp" in axes else 1)


def _check_samples(counts: tuple[int, ...] | None, samples: int, dim: int, shape: Any) -> None:
    if counts is None and shape[dim] != samples:
        raise ConfigError(
            f"dimension {dim} of shape {shape} should run over this replica's {samples} samples. "
            "Give dist_train.Output the batch_dim, and counts if samples own several entries."
        )
    if counts is not None and (
        len(counts) != samples or sum(counts) != shape[dim] or min(counts) < 0
    ):
        raise ConfigError(
            f"counts {list(counts)} must give, for each of this replica's {samples} samples, its "
            f"share of the {shape[dim]} entries in dimension {dim} of shape {shape}"
        )
