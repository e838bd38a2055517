"""Optimizer state as runs of each flattened parameter, so that any DP size can read it back."""

from typing import Any

import torch

from mindspeed_ext.errors import ConfigError

Piece = dict[str, Any]


def piece(shape: torch.Size, start: int, master: torch.Tensor, state: dict[str, Any]) -> Piece:
    """The elements from `start` of a parameter of `shape`: their values and their `state`."""
    return {
        "shape": list(shape),
        "start": start,
        "step": state.get("step"),
        "elements": {
            name: tensor.detach().reshape(-1)
            for name, tensor in {"param": master, **state}.items()
            if name != "step" and tensor is not None
        },
    }


def cut(
    name: str, saved: list[Piece], shape: torch.Size, start: int, like: torch.Tensor
) -> dict[str, Any]:
    """The state, with the values as "param", for as many elements from `start` as `like` has."""
    if not saved or saved[0]["shape"] != list(shape):
        held = f"has the shape {saved[0]['shape']}" if saved else "is missing"
        raise ConfigError(f"the model's {name} has the shape {list(shape)}, and there it {held}")
    runs: dict[str, list[torch.Tensor]] = {}
    for each in sorted(saved, key=lambda each: each["start"]):
        first = start - each["start"]
        for key, tensor in each["elements"].items():
            runs.setdefault(key, []).append(tensor[max(first, 0) : max(first + like.numel(), 0)])
    state = {key: torch.cat(parts).view(like.shape) for key, parts in runs.items()}
    step = saved[0]["step"]
    return state if step is None else {**state, "step": step.clone()}
