"""Sums CPU tensors over the workers of one host, through memory that they all map."""

import mmap
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from lockstep.datasets import memory_files

_SLOT_BYTES = 2 << 20
# Waking from a blocking call costs more than a small step, so a rank polls this long before it blocks.
POLL_SECONDS = 0.002

_Posted = tuple[torch.Tensor, tuple[torch.Tensor, ...]]


class SharedMemory:
    """Every rank adds the same values in rank order, so all get the same bits.

    The memory has no name, so a killed run leaves nothing behind. Ranks wait for each other on
    sockets, which close when a process dies.
    """

    def __init__(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:
        self._rank, self._size = rank, size
        self._peers = _connect(rank, size, gather)
        if rank == 0:
            descriptor = memory_files.create("lockstep")
            os.ftruncate(descriptor, 2 * size * _SLOT_BYTES)
            for peer in self._peers.values():
                socket.send_fds(peer, [b"m"], [descriptor])
        else:
            descriptor = socket.recv_fds(self._peers[0], 1, 1)[1][0]
        memory = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
        os.close(descriptor)
        # Two sets of slots take turns: a rank can be at most one meeting ahead of another.
        self._slots = memory.view(2, size, _SLOT_BYTES)
        self._turn = 0
        self._views: dict[tuple[int, int, torch.dtype, int], tuple[torch.Tensor, ...]] = {}

    def sum(self, *tensors: torch.Tensor) -> None:
        """Replace flat tensors with their sums over all ranks, in as few meetings as they fit in."""
        posted: list[_Posted] = []
        offset = 0
        for tensor in tensors:
            for part in tensor.split(_SLOT_BYTES // tensor.itemsize) if tensor.nbytes > _SLOT_BYTES else (tensor,):
                if offset + part.nbytes > _SLOT_BYTES:
                    self._add_up(posted)
                    posted, offset = [], 0
                slots = self._slots_for(part, offset)
                slots[self._rank].copy_(part)
                posted.append((part, slots))
                offset += -(-part.nbytes // 64) * 64
        self._add_up(posted)

    def _add_up(self, posted: list[_Posted]) -> None:
        self._turn ^= 1
        self._meet()
        if self._size == 2:
            for part, slots in posted:
                part.add_(slots[1 - self._rank])  # Either order of two gives the same bits.
            return
        # Each rank adds up one stripe, so that its work does not grow with the number of ranks.
        for _, slots in posted:
            first, *others = (slot.tensor_split(self._size)[self._rank] for slot in slots)
            for other in others:
                first.add_(other)
        self._meet()
        for part, slots in posted:
            part.copy_(slots[0])

    def _slots_for(self, part: torch.Tensor, offset: int) -> tuple[torch.Tensor, ...]:
        key = (self._turn, offset, part.dtype, part.nbytes)
        if key not in self._views:
            self._views[key] = self._slots[self._turn, :, offset : offset + part.nbytes].view(part.dtype).unbind()
        return self._views[key]

    def _meet(self) -> None:
        for peer in self._peers.values():
            peer.send(b".")
        patience = time.perf_counter() + POLL_SECONDS
        for rank, peer in self._peers.items():
            while True:
                try:
                    answer = peer.recv(1, socket.MSG_DONTWAIT if time.perf_counter() < patience else 0)
                    break
                except BlockingIOError:
                    os.sched_yield()
            if not answer:
                raise ConnectionError(f"Rank {rank} has gone.")


def _connect(rank: int, size: int, gather: Callable[[Any], list[Any]]) -> dict[int, socket.socket]:
    """A socket to every other rank. They meet in private folders, which no other user can enter."""
    peers = {}
    with ExitStack() as stack:
        # Not TMPDIR: a socket's path has a limit of about 100 bytes.
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "socket")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        listener.listen(size)
        for other, other_path in enumerate(gather(path)[:rank]):
            peers[other] = socket.socket(socket.AF_UNIX)
            peers[other].connect(other_path)
            peers[other].sendall(rank.to_bytes(4))
        for _ in range(rank + 1, size):
            peer = listener.accept()[0]
            peers[int.from_bytes(peer.recv(4, socket.MSG_WAITALL))] = peer
    for peer in peers.values():
        peer.settimeout(None)
    return peers
