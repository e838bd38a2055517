"""How every rank's keys and values reach this rank, and how their gradients return."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_ext.context_parallel.flags import GATHER
from mindspeed_ext.process_groups.groups import ContextGroups, GroupInfo

#: One rank's keys and values, or their gradients.
KV = Sequence[Tensor]
#: From a rank's index and block, this rank's share of the block's gradient.
Share = Callable[[int, KV], KV]


class _Transfer:
    """Sends a block to one rank and receives one from another, in the background.

    The overlap group carries the values. So every member posts a batch in each group, whatever
    the ring's length, and a backend that connects at first use finds them all there.
    """

    def __init__(self, block: KV, to: int, source: int, comm: GroupInfo) -> None:
        block = [tensor.contiguous() for tensor in block]
        self._sent, self._received = block, [torch.empty_like(tensor) for tensor in block]
        groups = [group for group in (comm.group, comm.overlap_group) if group is not None]
        batches: list[list[dist.P2POp]] = [[] for _ in groups]
        for sent, received, (group, batch) in zip(
            block, self._received, cycle(zip(groups, batches, strict=True))
        ):
            batch.append(dist.P2POp(dist.irecv, received, source, group))
            batch.append(dist.P2POp(dist.isend, sent, to, group))
        self._works = [work for batch in batches for work in dist.batch_isend_irecv(batch)]

    def wait(self) -> KV:
        """The block that came. The transfer then holds no memory."""
        for work in self._works:
            work.wait()
        received, self._sent, self._received, self._works = self._received, [], [], []
        return received


class Ring:
    """Blocks go round a window of neighbours, then on to the next. A plain ring's windows are 1."""

    def __init__(self, groups: ContextGroups) -> None:
        self.ring, self.window = groups.ring, groups.window

    def _ahead(self, windows: int, places: int) -> int:
        size = self.window.size
        window, place = divmod(self.ring.index, size)
        return ((window + windows) * size + (place + places) % size) % self.ring.size

    def _pass(self, block: KV, windows: int, places: int) -> _Transfer:
        to, source = (self.ring.ranks[self._ahead(n * windows, n * places)] for n in (1, -1))
        return _Transfer(block, to, source, self.ring if windows else self.window)

    def blocks(self, block: KV) -> Iterator[tuple[int, KV]]:
        """Each rank's index and block, ours first. The next travels while one is in use.

        The block for the next window leaves a whole lap early, since that link is the slow one.
        """
        laps, places = self.ring.size // self.window.size, self.window.size
        for lap in range(laps):
            next_lap = self._pass(block, 1, 0) if lap < laps - 1 else None
            for place in range(places):
                following = self._pass(block, 0, 1) if place < places - 1 else next_lap
                yield self._ahead(-lap, -place), block
                if following:
                    block = following.wait()

    def reduce_kv_grads(self, block: KV, share: Share) -> KV:
        """The sum of all ranks' shares of our block's gradient.

        A running sum follows each block one step behind, and its last hop leads to the owner.
        Our own share comes last: it hides that hop, and takes no memory until then.
        """
        arriving = None
        for used, visitor in enumerate(islice(self.blocks(block), 1, None), start=2):
            total = _plus(share(*visitor), arriving)
            arriving = self._pass(total, int(used % self.window.size == 0), 1)
        return _plus(share(self.ring.index, block), arriving)


class Gather:
    """All blocks at once, in collectives. Memory then grows with the whole sequence."""

    def __init__(self, groups: ContextGroups) -> None:
        self.ring = groups.ring

    def blocks(self, block: KV) -> Iterator[tuple[int, KV]]:
        block = [x.contiguous() for x in block]
        wholes = [x.new_empty(self.ring.size, *x.shape) for x in block]
        works = [
            dist.all_gather_into_tensor(whole.flatten(0, 1), x, self.ring.group, async_op=True)
            for whole, x in zip(wholes, block, strict=True)
        ]
        yield self.ring.index, block
        for work in works:
            work.wait()
        for source in range(self.ring.size):
            if source != self.ring.index:
                yield source, [whole[source] for whole in wholes]

    def reduce_kv_grads(self, block: KV, share: Share) -> KV:
        shares = {source: share(source, theirs) for source, theirs in self.blocks(block)}
        own = [x.contiguous() for x in shares[self.ring.index]]
        for total, *parts in zip(own, *(shares[rank] for rank in sorted(shares)), strict=True):
            dist.reduce_scatter_tensor(total, torch.cat(parts), group=self.ring.group)
        return own


def route(groups: ContextGroups) -> Ring | Gather:
    return Gather(groups) if groups.kind == GATHER else Ring(groups)


def _plus(totals: KV, arriving: _Transfer | None) -> KV:
    if arriving:
        for total, part in zip(totals, arriving.wait(), strict=True):
            total.add_(part)
    return totals
