"""The order in which tokens reach their experts."""

import torch
from torch import Tensor


def expert_major_entries(routing_map: Tensor, count: int | None) -> Tensor:
    """`expert * t + token` for the entries set in `routing_map` [t, e], in rising order.

    As in Megatron, a `count` above the number that are set is made up with the others.
    """
    routed = routing_map.T.bool().reshape(-1)
    if count is None or routed.is_cpu:
        entries = routed.nonzero().squeeze(1)
        if count is None or count == len(entries):
            return entries
    # A sort has a known output size, so the host need not wait for the device.
    return routed.to(torch.int8).argsort(descending=True, stable=True)[:count]
