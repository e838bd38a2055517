"""Tiles cover each visible score once, touch no hidden row or column, and share work evenly."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.context_parallel.documents import Documents, positions
from mindspeed_ext.context_parallel.tiles import tiles
from mindspeed_ext.ops.masks import CAUSAL, FULL, Band
from tests.context_parallel.cases import held
from tests.ops.formulas import quick

CPU = torch.device("cpu")
windows = st.sampled_from([FULL, CAUSAL]) | st.tuples(st.integers(-1, 12), st.integers(-1, 12))
chunks_and_padding = st.lists(
    st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=3
)


def _seen(sq, skv, window):
    return ~Band.of(sq, skv, window).hidden(slice(0, sq), slice(0, skv), CPU)


def _covered(documents, window, rank, source, size):
    count = torch.zeros([sum(documents.slots) // size] * 2, dtype=torch.int)
    found = tiles((documents, documents), window, rank, source, size, CPU)
    assert len(found) <= 1 or window not in (FULL, CAUSAL)
    for tile in found:
        for rows, keys in zip(tile.queries.spans, tile.keys.spans, strict=True):
            seen = _seen(len(rows), len(keys), tile.window)
            assert seen.any(0).all()
            assert seen.any(1).all()
            count[rows.start : rows.stop, keys.start : keys.stop] += seen
    return count


@quick
@given(st.integers(1, 5), chunks_and_padding, windows)
def test_tiles_cover_exactly_what_is_visible(size, shapes, window):
    slots = tuple(2 * size * chunk for chunk, _ in shapes)
    lengths = tuple(max(2 * size * chunk - padding, 0) for chunk, padding in shapes)
    blocks = [
        torch.nn.functional.pad(_seen(length, length, window), (0, slot - length) * 2)
        for slot, length in zip(slots, lengths, strict=True)
    ]
    visible, documents = torch.block_diag(*blocks).int(), Documents(slots, lengths)
    for rank in range(size):
        rows = held(slots, rank, size)
        assert torch.equal(positions(slots, range(rank, rank + 1), size), rows)
        for source in range(size):
            expected = visible[rows][:, held(slots, source, size)]
            assert torch.equal(_covered(documents, window, rank, source, size), expected)


@quick
@given(st.integers(2, 8), st.integers(1, 3))
def test_under_a_causal_mask_all_ranks_do_equal_work_at_each_step(size, chunk):
    documents = Documents.single(2 * size * chunk)
    for step in range(size):
        work = {
            int(_covered(documents, CAUSAL, r, (r - step) % size, size).sum()) for r in range(size)
        }
        assert work == {2 * chunk**2 + (0 if step else chunk)}
