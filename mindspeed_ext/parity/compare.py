"""Measure how far a layout's training run is from the one-process run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mindspeed_ext.parity.job import Piece, Step

#: The largest relative L2 error allowed in fp32.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Report:
    #: For loss, gradients, norm and weights: the largest relative error, and where it is.
    worst: dict[str, tuple[float, str]]

    def failures(self, tolerance: float = TOLERANCE) -> list[str]:
        return [
            f"{kind}: {error:.2e} at {where}"
            for kind, (error, where) in self.worst.items()
            if error > tolerance
        ]


def compare(oracle: list[Step], ranks: list[list[Step]]) -> Report:
    """Check every rank's every piece, replicas included, and that together they cover all."""
    worst: dict[str, tuple[float, str]] = {}
    for number, (expected, *steps) in enumerate(zip(oracle, *ranks, strict=True), start=1):
        errors = {
            "loss": _loss_errors(expected, steps),
            "gradients": _tensor_errors(expected.gradients, [step.gradients for step in steps]),
            "norm": _norm_errors(expected, steps),
            "weights": _tensor_errors(expected.weights, [step.weights for step in steps]),
        }
        for kind, found in errors.items():
            error, where = max(found)
            if kind not in worst or error > worst[kind][0]:
                worst[kind] = error, f"step {number}, {where}"
    return Report(worst)


def _error(actual: float | torch.Tensor, expected: float | torch.Tensor) -> float:
    actual, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (actual, expected))
    distance = (actual - expected).norm()
    return 0.0 if distance == 0 else float((distance / expected.norm()).nan_to_num(math.inf))


def _norm_errors(expected: Step, steps: list[Step]) -> Iterator[tuple[float, str]]:
    for rank, step in enumerate(steps):
        frozen = step.norm is None and not any(piece.data.any() for piece in step.gradients)
        if expected.norm is not None and not frozen:
            yield _error(step.norm or math.nan, expected.norm), f"rank {rank}"


def _loss_errors(expected: Step, steps: list[Step]) -> Iterator[tuple[float, str]]:
    for index, loss in expected.losses.items():
        found = [step.losses[index] for step in steps if index in step.losses] or [math.nan]
        yield max(_error(actual, loss) for actual in found), f"microbatch {index}"


def _tensor_errors(expected: list[Piece], ranks: list[list[Piece]]) -> Iterator[tuple[float, str]]:
    whole = {piece.key: torch.empty(piece.global_shape) for piece in expected}
    for piece in expected:
        whole[piece.key][piece.index] = piece.data
    # A gradient that is zero in theory, such as that of the keys' bias, holds only rounding.
    noise = 1e-6 * max(float(tensor.abs().max()) for tensor in whole.values())
    seen = {key: torch.zeros_like(tensor, dtype=torch.bool) for key, tensor in whole.items()}
    for rank, pieces in enumerate(ranks):
        for piece in pieces:
            seen[piece.key][piece.index] = True
            layer = "".join(f"[{i}]" for i in piece.index if isinstance(i, int))
            right = whole[piece.key][piece.index]
            both_zero = bool((torch.stack([piece.data, right]).abs() < noise).all())
            error = 0.0 if both_zero else _error(piece.data, right)
            yield error, f"rank {rank}, {piece.key}{layer}"
    for key, mask in seen.items():
        if not mask.all():
            yield math.inf, f"{key}, part of which no rank holds"
