"""Tilings of an activation."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext.tensor_parallel_2d.tiles import Tiling, _part

TILINGS = st.builds(
    lambda rows, first: Tiling(rows, 6 // rows, first), st.sampled_from([1, 2, 3, 6]), st.booleans()
)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(TILINGS, TILINGS, st.integers(0, 5))
def test_the_parts_that_ranks_send_fill_the_receivers_tile(source, target, receiver):
    whole = torch.arange(144.0).view(12, 2, 6)
    wanted = target.tile(receiver, whole.shape)
    received = torch.zeros_like(_part(whole, wanted))
    for sender in range(6):
        held = source.tile(sender, whole.shape)
        sent, place = _part(_part(whole, held), wanted, held), _part(received, held, wanted)
        place += sent.reshape(place.shape)
    assert torch.equal(received, _part(whole, wanted))
