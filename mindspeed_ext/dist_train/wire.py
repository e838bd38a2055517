"""Messages as HCCL can carry them: contiguous int8, never empty, to a named rank, with no tag."""

import functools
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.dist_train.schedule import SENDS_IN_FLIGHT

#: Tensors that come to at most this many bytes travel inside their header's message.
INLINE_BYTES = 2**15
_LENGTHS = struct.Struct("<qq")  # of the envelope and of its header
_ALIGNMENT = 16
_FIRST_CAPACITY = 64


class _Held:
    """A message that waits for its place among those of another wire."""

    def __init__(self, route: tuple[int, int], start: Callable[[], Any]) -> None:
        self.route, self.start = route, start
        self.work: Any = None

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()


def exchange(ends: list[tuple["Wire", Iterator[None]]]) -> None:
    """Take this rank's ends of one transfer through their phases; the giving end comes first.

    A rank at both ends posts each phase's messages by sender and then by receiver, as all do.
    """
    if len(ends) == 1:
        deque(ends[0][1], maxlen=0)
        return
    held: list[_Held] = []
    for wire, _ in ends:
        wire.held = held
    running = [phases for _, phases in ends]
    while running:
        running = [phases for phases in running if next(phases, True) is None]
        for message in sorted(held, key=lambda message: message.route):
            message.work = message.start()
        held.clear()
    for wire, _ in ends:
        wire.held = None


class Wire:
    """One rank's messages over one edge. Callers keep both ends to the same order."""

    def __init__(self, group: Any = None, loop: deque[torch.Tensor] | None = None) -> None:
        """`loop` holds a rank's messages to itself, and is common to both of its ends."""
        self.rank, self._loop = dist.get_rank(), deque() if loop is None else loop
        self.in_flight = SENDS_IN_FLIGHT
        self.held: list[_Held] | None = None
        # The group's own methods, which spare `isend`'s checks. They take its ranks, and a tag.
        self.group: Any = dist.group.WORLD if group is None else group
        self._index = functools.cache(lambda peer: dist.get_group_rank(self.group, peer))
        self._like = torch.empty(0, device="cuda")
        self.device = self._like.device
        self._sending: deque[list[Any]] = deque([[]])
        #: By peer, the length of an envelope's first message: that of the longest so far.
        self._capacity: dict[int, int] = defaultdict(lambda: _FIRST_CAPACITY)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._sending[-1].append(self._submit(True, tensor.contiguous(), peer))

    def receive(self, tensor: torch.Tensor, peer: int) -> Any:
        """Start to fill `tensor`, which is contiguous; returns the work to wait for."""
        return self._submit(False, tensor, peer)

    def _submit(self, sends: bool, tensor: torch.Tensor, peer: int) -> Any:
        if self.held is None:
            return self._start(sends, tensor, peer)
        route = (self.rank, peer) if sends else (peer, self.rank)
        self.held.append(_Held(route, lambda: self._start(sends, tensor, peer)))
        return self.held[-1]

    def _start(self, sends: bool, tensor: torch.Tensor, peer: int) -> Any:
        if peer != self.rank:
            return self.post(self.group.send if sends else self.group.recv, tensor, peer)
        if sends:
            self._loop.append(_bytes(tensor))
        else:
            _bytes(tensor).copy_(self._loop.popleft())
        return None

    def post(self, operation: Any, tensor: torch.Tensor, peer: int) -> Any:
        return operation([_bytes(tensor)], self._index(peer), 0)

    def end_batch(self, keep: int | None = None) -> None:
        """Wait for all but the latest `keep` batches of sends, which frees their tensors."""
        while len(self._sending) > (self.in_flight if keep is None else keep):
            for work in self._sending.popleft():
                work.wait()
        self._sending.append([])

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._like.new_empty(shape, dtype=dtype)

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """The data of `tensor`, on the device."""
        tensor = tensor.detach()
        return tensor if tensor.device == self.device else tensor.to(self.device)

    def envelope(self, header: bytes, tensors: list[torch.Tensor]) -> torch.Tensor:
        length, pieces = _aligned(_LENGTHS.size + len(header)), []
        for tensor in tensors:
            pieces.append(_bytes(tensor.contiguous()))
            if gap := -tensor.nbytes % _ALIGNMENT:
                pieces.append(self.empty([gap], torch.int8).zero_())
            length += tensor.nbytes + gap
        return torch.cat([_opening(header, length, self.device), *pieces])

    def send_envelopes(self, envelopes: dict[int, torch.Tensor]) -> Iterator[None]:
        """One message a peer. What is longer than any envelope before it follows in a second."""
        rests = {}
        for peer, envelope in envelopes.items():
            length, capacity = envelope.numel(), self._capacity[peer]
            if length > capacity:
                self._capacity[peer] = length
                envelope, rests[peer] = envelope[:capacity], envelope[capacity:]
            elif length < capacity:
                envelope = torch.nn.functional.pad(envelope, (0, capacity - length))
            self.send(envelope, peer)
        yield
        for peer, rest in rests.items():
            self.send(rest, peer)
        yield

    def receive_envelopes(
        self, peers: list[int]
    ) -> Generator[None, None, list[tuple[bytes, torch.Tensor, int]]]:
        """From each peer: the header, the envelope, and where in it the first tensor starts."""
        envelopes = [self.empty([self._capacity[peer]], torch.int8) for peer in peers]
        works = list(map(self.receive, envelopes, peers))
        yield
        data, rests = [], []
        for at, (peer, work) in enumerate(zip(peers, works, strict=True)):
            work.wait()
            data.append(envelopes[at].numpy(force=True))
            if (length := _LENGTHS.unpack_from(data[at])[0]) > len(data[at]):
                self._capacity[peer] = length
                rest = self.empty([length - len(data[at])], torch.int8)
                rests.append((at, rest, self.receive(rest, peer)))
        yield
        for at, rest, work in rests:
            work.wait()
            envelopes[at] = torch.cat([envelopes[at], rest])
            data[at] = envelopes[at].numpy(force=True)
        return list(map(_opened, envelopes, data))


def _opened(envelope: torch.Tensor, data: Any) -> tuple[bytes, torch.Tensor, int]:
    end = _LENGTHS.size + _LENGTHS.unpack_from(data)[1]
    return data[_LENGTHS.size : end].tobytes(), envelope, _aligned(end)


def unpack(
    envelope: torch.Tensor, start: int, shape: Any, dtype: torch.dtype
) -> tuple[torch.Tensor, int]:
    """A view of the tensor at `start`, and where the next one starts."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return envelope[start : start + size].view(dtype).view(shape), start + _aligned(size)


@functools.lru_cache(maxsize=64)
def _opening(header: bytes, length: int, device: torch.device) -> torch.Tensor:
    data = _LENGTHS.pack(length, len(header)) + header
    padded = bytearray(data.ljust(_aligned(len(data)), b"\0"))
    return torch.frombuffer(padded, dtype=torch.int8).to(device)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.int8 and tensor.ndim == 1:
        return tensor
    return tensor.as_strided([tensor.numel()], [1]).view(torch.int8)
