"""How a sub-model describes a tensor that it hands on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Output:
    """A tensor, and where its samples and its sequence lie. The defaults fit [s, b, h]."""

    tensor: Any
    #: The dimension that runs over this replica's samples, in order.
    batch_dim: int = 1
    #: How many entries along `batch_dim` each sample owns, where that is not one each.
    counts: Sequence[int] | None = None
    sequence_dim: int = 0
    #: How this rank's sequence is cut: "cp" (Megatron's two chunks a rank), "sp", both or neither.
    split: Sequence[str] = ()
    #: How the consumer's ranks get the sequence. By default, each gets all of it.
    deliver: Sequence[str] = ()
    #: Where replicas that feed one consumer differ in shape, extend the smaller with zeros.
    pad: bool = False
