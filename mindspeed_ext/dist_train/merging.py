"""Join what several replicas send to one rank, sample after sample."""

from mindspeed_ext.dist_train.message import Header, Leaf
from mindspeed_ext.dist_train.routes import Routes
from mindspeed_ext.errors import ConfigError


def merge(
    routes: Routes, rank: int, samples: int, headers: dict[int, Header]
) -> tuple[Header, dict[int, list[int]]]:
    """What `rank` will hold; and, by sender and leaf, where that replica's rows start."""
    for header in headers.values():
        if header.samples * routes.source.dp != samples * routes.target.dp:
            raise ConfigError(
                f"the sender's micro-batch size {header.samples} x DP {routes.source.dp} is not "
                f"the receiver's {samples} x DP {routes.target.dp}. Give each sub-model the size "
                "that dist_train.get_micro_batch_size returns."
            )
    senders = sorted(headers, key=routes.source.place)
    first, *others = [h for h in headers.values() if h.tree or h.leaves[0]] or [headers[senders[0]]]
    if any(other.tree != first.tree for other in others):
        raise ConfigError("replicas returned different lists or dicts; put None for a missing item")
    starts: dict[int, list[int]] = {sender: [] for sender in senders}
    merged = []
    for number in range(len(first.leaves)):
        pieces, row = [], 0
        for sender in senders:
            header = headers[sender]
            starts[sender].append(row)
            if leaf := header.leaves[number if header.tree else 0]:
                runs = routes.wanted(leaf, header.samples, sender, rank)
                leaf = leaf._replace(shape=tuple(sum(map(len, dim)) for dim in runs))
                row += 0 if leaf.batch_dim is None else leaf.shape[leaf.batch_dim]
            pieces.append(leaf)
        merged.append(_joined(pieces, row))
    return Header(samples, first.tree, tuple(merged)), starts


def _joined(pieces: list[Leaf | None], rows: int) -> Leaf | None:
    present = [piece for piece in pieces if piece]
    if not present or present[0].batch_dim is None:
        return pieces[0]
    dim = present[0].batch_dim
    if len(present) < len(pieces) and any(piece.counts is None for piece in present):
        raise ConfigError(
            "one replica returned None where another returned a tensor, so samples would lose "
            "their place. Give dist_train.Output counts, which may be zero."
        )
    present = [piece for piece in present if piece.shape[dim]] or present[:1]
    if len({(p.dtype, len(p.shape), p.batch_dim, p.deliver, p.pad) for p in present}) > 1:
        raise ConfigError(f"replicas describe one output in different ways: {present}")
    shapes = {(*piece.shape[:dim], rows, *piece.shape[dim + 1 :]) for piece in present}
    if len(shapes) > 1 and not present[0].pad:
        raise ConfigError(
            f"replicas sent shapes {[list(piece.shape) for piece in present]}, which cannot be "
            f"joined along dimension {dim}. Pack them and give counts, or set pad=True."
        )
    return present[0]._replace(
        shape=tuple(map(max, zip(*shapes, strict=True))),
        needs_gradient=any(piece.needs_gradient for piece in present),
    )
