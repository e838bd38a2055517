"""The rule of every load: each weight of the model is loaded, and each saved weight is used."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]
_LENIENT = "pass --dist-ckpt-strictness log_all."
TO_KEEP_RANDOM = f"To leave those weights untrained, at their random initial values, {_LENIENT}"
TO_DROP = f"To drop those weights, {_LENIENT}"
#: State beside the weights that a model works out for itself.
_NO_WEIGHT = re.compile(r"_extra_state|inv_freq$")


@dataclass(frozen=True)
class Mismatch:
    #: The model's weights that the checkpoint lacks.
    missing: frozenset[str] = frozenset()
    #: The checkpoint's weights that the model lacks.
    unused: frozenset[str] = frozenset()
    #: In words, for each weight that has another shape there.
    reshaped: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.missing or self.unused or self.reshaped)

    def __or__(self, other: "Mismatch") -> "Mismatch":
        return Mismatch(
            self.missing | other.missing, self.unused | other.unused, self.reshaped | other.reshaped
        )

    def __str__(self) -> str:
        parts = [min(self.reshaped)] if self.reshaped else []
        if self.missing:
            parts.append(f"it lacks {_some(self.missing, 'the model')}")
        if self.unused:
            parts.append(f"the model lacks {_some(self.unused, 'the checkpoint')}")
        return "; ".join(parts)

    @property
    def advice(self) -> str:
        """No flag is offered where it would swap trained weights for random ones."""
        if self.reshaped or (self.missing and self.unused):
            return "Give the model the flags and layers that it was saved with."
        return TO_KEEP_RANDOM if self.missing else TO_DROP


def _some(names: frozenset[str], owner: str) -> str:
    return f"{len(names)} of {owner}'s weights, such as {min(names)}"


def compare(model: Shapes, saved: Shapes) -> Mismatch:
    own, theirs = (
        {name for name in side if not _NO_WEIGHT.search(name)} for side in (model, saved)
    )
    reshaped = (
        f"{name} has the shape {list(saved[name])} there, and {list(model[name])} in the model"
        for name in own & theirs
        if saved[name] != model[name]
    )
    return Mismatch(frozenset(own - theirs), frozenset(theirs - own), frozenset(reshaped))


def model_sections(state: Mapping[Any, Any]) -> dict[str, Any]:
    """Megatron's state has "model", or "model0" and so on for virtual stages."""
    return {key: value for key, value in state.items() if re.fullmatch(r"model\d*", str(key))}


def shapes_by_name(state: Mapping[Any, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors in the model's sections, under dotted names."""
    shapes = {}
    pending = list(model_sections(state).items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, Mapping):
            pending += [(f"{name}.{key}", inner) for key, inner in value.items()]
        elif hasattr(value, "shape"):
            shapes[name] = tuple(value.shape)
    return shapes
