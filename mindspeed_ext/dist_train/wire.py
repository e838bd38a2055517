"""Messages as HCCL can carry them: contiguous int8, never empty, to a named rank, with no tag."""

import functools
import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

#: Tensors that come to at most this many bytes travel inside their header's message.
INLINE_BYTES = 2**15
_LENGTHS = struct.Struct("<qq")  # of the envelope and of its header
_ALIGNMENT = 16
_FIRST_CAPACITY = 64
_BATCHES_IN_FLIGHT = 2


class Wire:
    """One rank's messages over one edge. Callers keep both ends to the same order."""

    def __init__(self, group: Any = None) -> None:
        # The group's own methods, which spare `isend`'s checks. They take its ranks, and a tag.
        self.group: Any = dist.group.WORLD if group is None else group
        self._index = functools.cache(lambda peer: dist.get_group_rank(self.group, peer))
        self._like = torch.empty(0, device="cuda")
        self.device = self._like.device
        self._sending: deque[list[Any]] = deque([[]])
        #: By peer, the length of an envelope's first message: that of the longest so far.
        self._capacity: dict[int, int] = defaultdict(lambda: _FIRST_CAPACITY)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._sending[-1].append(self.post(self.group.send, tensor.contiguous(), peer))

    def receive(self, tensor: torch.Tensor, peer: int) -> Any:
        """Start to fill `tensor`, which is contiguous; returns the work to wait for."""
        return self.post(self.group.recv, tensor, peer)

    def post(self, operation: Any, tensor: torch.Tensor, peer: int) -> Any:
        return operation([_bytes(tensor)], self._index(peer), 0)

    def end_batch(self, keep: int = _BATCHES_IN_FLIGHT) -> None:
        """Wait for all but the latest `keep` batches of sends, which frees their tensors."""
        while len(self._sending) > keep:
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

    def send_envelopes(self, envelopes: dict[int, torch.Tensor]) -> None:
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
        for peer, rest in rests.items():
            self.send(rest, peer)

    def receive_envelopes(self, peers: list[int]) -> list[tuple[bytes, torch.Tensor, int]]:
        """From each peer: the header, the envelope, and where in it the first tensor starts."""
        firsts = [self.empty([self._capacity[peer]], torch.int8) for peer in peers]
        for work in list(map(self.receive, firsts, peers)):
            work.wait()
        return list(map(self._open, firsts, peers))

    def _open(self, envelope: torch.Tensor, peer: int) -> tuple[bytes, torch.Tensor, int]:
        data = envelope.numpy(force=True)
        length, header_length = _LENGTHS.unpack_from(data)
        if length > len(data):
            self._capacity[peer] = length
            rest = self.empty([length - len(data)], torch.int8)
            self.receive(rest, peer).wait()
            envelope = torch.cat([envelope, rest])
            data = envelope.numpy(force=True)
        end = _LENGTHS.size + header_length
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
