"""The two ends of an edge: outputs go straight to the ranks that need them, and gradients return.

A transfer has three phases: envelopes, the rest of long envelopes, and tensors. In each, a rank
takes its peers in ascending order. The generators here pause between phases, for `wire.exchange`.
"""

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch

from mindspeed_ext.dist_train import message
from mindspeed_ext.dist_train.merging import merge
from mindspeed_ext.dist_train.message import Header, Leaf
from mindspeed_ext.dist_train.output import Output
from mindspeed_ext.dist_train.routes import Routes
from mindspeed_ext.dist_train.wire import INLINE_BYTES, Wire, unpack
from mindspeed_ext.errors import ConfigError

_PLANS_KEPT = 256


class LeafPart(NamedTuple):
    """One message's worth of one leaf."""

    peer: int
    leaf: int
    #: Where it lies in this rank's tensor.
    box: tuple[slice, ...]
    shape: tuple[int, ...]

    def of(self, tensors: Any) -> torch.Tensor:
        """A view of this part, given a tensor for each leaf."""
        tensor: torch.Tensor = tensors[self.leaf]
        return tensor if tensor.shape == self.shape else tensor[self.box]


class TransferPlan(NamedTuple):
    #: For each peer that exchanges a header with this rank, the parts that travel with it.
    inline: dict[int, list[LeafPart]]
    forward: list[LeafPart]
    backward: list[LeafPart]


@dataclass
class Crossing:
    """One microbatch at one end of an edge."""

    header: Header
    tensors: list[Any]
    plan: TransferPlan
    #: At the sending end, by leaf, once they are on their way back.
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    #: Receives under way: the work, and what then puts its data in place.
    arriving: list[tuple[Any, Callable[[], Any] | None]] = field(default_factory=list)

    def expect(self, wire: Wire, peer: int, place: torch.Tensor, add: bool = False) -> None:
        if place.is_contiguous() and not add:
            self.arriving.append((wire.receive(place, peer), None))
            return
        buffer = wire.empty(place.shape, place.dtype)
        store = functools.partial(place.add_ if add else place.copy_, buffer)
        self.arriving.append((wire.receive(buffer, peer), store))

    def wait(self) -> None:
        for work, store in self.arriving:
            work.wait()
            if store:
                store()
        self.arriving.clear()


class _End:
    def __init__(self, routes: Routes, rank: int, wire: Wire, peers: list[int]) -> None:
        self.routes, self.rank, self.wire, self.peers = routes, rank, wire, peers

    def _plan_with(self, plan: TransferPlan, peer: int, header: Header, starts: Any = None) -> None:
        """Add the traffic with `peer`. A receiver gives where that replica's rows start."""
        pair = (self.rank, peer) if starts is None else (peer, self.rank)
        forward: list[LeafPart] = []
        directions = (self.routes.forward, forward), (self.routes.backward, plan.backward)
        size = 0
        for number, leaf in enumerate(header.leaves):
            if leaf is None:
                continue
            for route, parts in directions:
                for shape, index, in_target in route(leaf, header.samples, *pair):
                    if starts is not None:
                        index = _shifted(in_target, leaf.batch_dim, starts[number])
                    parts.append(LeafPart(peer, number, index, shape))
                    size += prod(shape) * leaf.torch_dtype.itemsize if parts is forward else 0
        if self.routes.speaks(*pair):
            plan.inline[peer], forward = (forward, []) if size <= INLINE_BYTES else ([], forward)
        plan.forward.extend(forward)


def _shifted(index: tuple[slice, ...], dim: int | None, by: int) -> tuple[slice, ...]:
    return tuple(slice(s.start + by, s.stop + by) if d == dim else s for d, s in enumerate(index))


class Sender(_End):
    def __init__(self, routes: Routes, rank: int, wire: Wire, is_boundary: bool = True) -> None:
        super().__init__(routes, rank, wire, routes.receivers(rank))
        self.is_boundary = is_boundary
        self._plan = functools.lru_cache(_PLANS_KEPT)(self._make_plan)

    def sending(
        self, output: Any, samples: int, gradients: bool, sharded: bool
    ) -> Generator[None, None, Crossing]:
        """Start to send `output`. `sharded`: the sub-model splits its sequences over ranks."""
        values: list[Any] = []
        tree = message.flatten(output, values)
        leaves = tuple(self._leaf(value, samples, gradients, sharded) for value in values)
        header = Header(samples, tree, leaves)
        tensors = [value.tensor if isinstance(value, Output) else value for value in values]
        plan, wire = self._plan(header), self.wire
        data: list[Any] = [t if t is None else wire.take(t) for t in tensors]
        envelopes, encoded, before = {}, message.encode(header), None
        for peer, parts in plan.inline.items():
            if (contents := [part[1:] for part in parts]) != before:  # TP peers get the same
                envelope, before = wire.envelope(encoded, [p.of(data) for p in parts]), contents
            envelopes[peer] = envelope
        yield from wire.send_envelopes(envelopes)
        for part in plan.forward:
            wire.send(part.of(data), part.peer)
        return Crossing(header, tensors, plan)

    def _leaf(self, value: Any, samples: int, gradients: bool, sharded: bool) -> Leaf | None:
        tensor = value.tensor if isinstance(value, Output) else value
        if tensor is None:
            return None
        if not self.is_boundary:
            return message.as_it_is(tensor, gradients)
        if value is tensor:
            if sharded:
                raise ConfigError(
                    "under sequence or context parallelism, wrap each output in "
                    "dist_train.Output, whose `split` says whether its sequence is cut"
                )
            value = Output(tensor, batch_dim=int(tensor.ndim > 1))
        return message.described(value, samples, self.routes.source, self.routes.target, gradients)

    def _make_plan(self, header: Header) -> TransferPlan:
        plan = TransferPlan({}, [], [])
        for peer in self.peers:
            self._plan_with(plan, peer, header)
        return plan

    def expect_gradients(self, sent: Crossing) -> None:
        summed = {}
        for number, leaf in enumerate(sent.header.leaves):
            if leaf and leaf.needs_gradient:
                tensor = sent.tensors[number]
                sent.gradients[number] = self.wire.empty(tensor.shape, tensor.dtype)
                summed[number] = self.routes.target.cp > 1 and "cp" not in leaf.deliver
                if summed[number]:
                    sent.gradients[number].zero_()
        for part in sent.plan.backward:
            place = part.of(sent.gradients)
            sent.expect(self.wire, part.peer, place, add=summed[part.leaf])

    def gradients(self, sent: Crossing, scale: float) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that needs a gradient, and its gradient times `scale`."""
        sent.wait()
        pairs = []
        for number, gradient in sent.gradients.items():
            leaf, tensor = sent.header.leaves[number], sent.tensors[number]
            assert leaf is not None
            # CP ranks that hold the same tensor add up their parameters' gradients.
            factor = scale if "cp" in leaf.split else scale / self.routes.source.cp
            gradient = gradient if factor == 1 else gradient.mul_(factor)
            if gradient.device != tensor.device:
                gradient = gradient.to(tensor.device)
            pairs.append((tensor, gradient))
        return pairs


class Receiver(_End):
    def __init__(self, routes: Routes, rank: int, wire: Wire) -> None:
        super().__init__(routes, rank, wire, routes.senders(rank))
        self.speakers = [peer for peer in self.peers if routes.speaks(peer, rank)]
        self._plan = functools.lru_cache(_PLANS_KEPT)(self._make_plan)

    def expecting(self, samples: int) -> Generator[None, None, Crossing]:
        """Read the headers, and start to receive the tensors."""
        wire = self.wire
        envelopes = yield from wire.receive_envelopes(self.speakers)
        header, plan = self._plan(samples, *(data for data, _, _ in envelopes))
        tensors: list[Any] = [
            leaf and wire.empty(leaf.shape, leaf.torch_dtype) for leaf in header.leaves
        ]
        for leaf, tensor in zip(header.leaves, tensors, strict=True):
            if leaf and leaf.pad:
                tensor.zero_()
        crossing = Crossing(header, tensors, plan)
        for part in plan.forward:
            crossing.expect(wire, part.peer, part.of(tensors))
        for (_, envelope, start), parts in zip(envelopes, plan.inline.values(), strict=True):
            for part in parts:
                data, start = unpack(envelope, start, part.shape, tensors[part.leaf].dtype)
                part.of(tensors).copy_(data)
        return crossing

    def value(self, received: Crossing) -> Any:
        """This rank's samples of the output, in the lists and dicts that it came in."""
        received.wait()
        for leaf, tensor in zip(received.header.leaves, received.tensors, strict=True):
            if leaf and leaf.needs_gradient:
                tensor.requires_grad_()
        return message.unflatten(received.header.tree, iter(received.tensors))

    def post_gradients(self, received: Crossing) -> None:
        """A tensor that the loss did not depend on returns zeros."""
        for part in received.plan.backward:
            tensor = received.tensors[part.leaf]
            gradient = (
                tensor.new_zeros(part.shape) if tensor.grad is None else tensor.grad[part.box]
            )
            self.wire.send(gradient, part.peer)

    def _make_plan(self, samples: int, *encoded: bytes) -> tuple[Header, TransferPlan]:
        headers = dict(zip(self.speakers, map(message.decode, encoded), strict=True))
        merged, starts = merge(self.routes, self.rank, samples, headers)
        replica = self.routes.source.place
        speaker = {replica(peer)[0]: peer for peer in self.speakers}
        plan = TransferPlan({}, [], [])
        for peer in self.peers:
            through = speaker[replica(peer)[0]]
            self._plan_with(plan, peer, headers[through], starts[through])
        return merged, plan
