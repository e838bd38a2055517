"""The largest messages of context-parallel attention, and of weights that are cut both ways."""

from collections.abc import Iterator
from math import ceil, lcm

from mindspeed_ext.context_parallel.flags import GATHER, HYBRID, RING, ULYSSES
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.process_groups.layout import Layout

_OVERLAP_GROUPS = {"nd1_dim1": "ag_x_sd_rcv_overlap", "nd1_dim2": "ag_y_sd_rcv_overlap"}
Messages = Iterator[tuple[str, float]]


def largest_messages(layout: Layout, job: JobShape, tokens: int) -> dict[str, float]:
    """Bytes by group name, with `tokens` in a microbatch on one CP rank."""
    largest: dict[str, float] = {}
    for name, size in (*_attention(layout, job, tokens), *_matmuls(layout, job, tokens)):
        largest[name] = max(size, largest.get(name, 0))
    return largest


def _attention(layout: Layout, job: JobShape, tokens: int) -> Messages:
    size, parts = layout.attention_cp, layout.tp // layout.tensor.y
    whole, overlap = ("tp_y_cp", "tp_y_cp_overlap") if layout.tensor.xy else ("cp", "cp2")
    by_layer = {HYBRID} if len(layout.cp_levels) == 2 else set()  # a config alone may ask for it
    for kind in layout.context.kinds | by_layer:
        degree = layout.context.degree(kind, size, layout.cp_levels)
        keys = tokens / layout.tensor.y * _key_width(job, parts, degree)
        queries = tokens * job.query_width / layout.tp
        heads = (queries + 2 * keys) * job.activation_bytes
        hop = 2 * keys * job.activation_bytes  # keys and values, or their gradients
        ring = dict.fromkeys((overlap, "cp_ring_intra", "cp_ring_intra_overlap"), hop)
        yield from {
            RING: ring | {whole: hop},
            ULYSSES: {whole: heads},
            HYBRID: ring | {"cp_ulysses": heads, "cp_ring": hop, "hcp": max(heads, hop)},
            GATHER: {whole: keys * size * job.activation_bytes},
        }[kind].items()


def _key_width(job: JobShape, parts: int, degree: int) -> float:
    """On one of `parts` ranks. Heads are repeated until `degree` ranks can share them."""
    if not job.num_attention_heads:
        return job.key_width / parts
    head = job.query_width / job.num_attention_heads
    return lcm(ceil(job.key_width / head / parts), degree) * head


def _matmuls(layout: Layout, job: JobShape, tokens: int) -> Messages:
    first, second = ("nd1_dim1", "nd1_dim2"), ("nd2_dim1", "nd2_dim2")
    #: Each weight's inputs and outputs, and the groups among which its outputs and inputs are cut.
    weights = []
    if layout.tensor.xy:
        second = first[1], first[0]
        weights += [(job.hidden_size, job.qkv_width, first)]
        weights += [(job.query_width, job.hidden_size, second)]
    if layout.tensor.xy or layout.tensor.nd:
        weights += [
            (job.hidden_size, job.fc1_width, first),
            (job.ffn_width, job.hidden_size, second),
        ]
    for inputs, outputs, names in weights:
        for name, width in zip(names, (inputs, outputs), strict=True):
            tile = tokens * width / layout.tp * job.activation_bytes
            yield name, tile * layout.extra_families[name].size
            if name in _OVERLAP_GROUPS:
                yield _OVERLAP_GROUPS[name], tile
    if layout.tensor.nd:  # from the first weight's tiles to the second's
        yield "tp", tokens * job.ffn_width / layout.tp * job.activation_bytes
