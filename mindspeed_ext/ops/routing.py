"""The order in which tokens reach their experts. Shared by both bodies of `permute`."""

import torch
from torch import Tensor


def expert_major_order(routing_map: Tensor, num_out_tokens: int | None) -> Tensor:
    """The token of every entry set in `routing_map` [t, e], sorted by expert and then by token."""
    routed = routing_map.T.bool()
    if num_out_tokens is None or routed.device.type == "cpu":
        return routed.nonzero()[:num_out_tokens, 1].contiguous()
    # A sort has a known output size, so the host need not wait for the device.
    entries = routed.to(torch.int8).reshape(-1).argsort(descending=True, stable=True)
    return entries[:num_out_tokens] % len(routing_map)
