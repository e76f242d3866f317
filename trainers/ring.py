"""Sums small CPU tensors over workers on several hosts, in the caller's own thread.

gloo hands each sum through two other threads, and for a small model waking them takes longer than the step.
"""

import os
import secrets
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from lockstep.trainers.shared_memory import POLL_SECONDS

MOST_BYTES = 4 << 20
"""Larger sums do better in gloo, which works on them while the backward pass goes on."""


class Ring:
    """Each stripe is added up on its way round, and then goes round again, so all ranks get the same bits."""

    def __init__(self, rank: int, size: int, address: str, gather: Callable[[Any], list[Any]]) -> None:
        self._rank, self._size = rank, size
        with listen(address) as listener:
            own_word = secrets.token_bytes(16)
            place, word = gather((listener.getsockname()[:2], own_word))[(rank + 1) % size]
            self._next = socket.create_connection(place)
            self._next.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._next.sendall(word)
            self._previous = _accept(listener, own_word)
        for peer in (self._next, self._previous):
            peer.setblocking(False)

    def sum(self, *tensors: torch.Tensor) -> None:
        """Replace flat tensors with their sums over all ranks."""
        size = self._size
        edges = [list(pairwise(len(tensor) * i // size for i in range(size + 1))) for tensor in tensors]
        stripes = [[t[slice(*own[i])] for t, own in zip(tensors, edges, strict=True)] for i in range(size)]
        for turn in range(2 * (size - 1)):
            given, wanted = stripes[(self._rank - turn) % size], stripes[(self._rank - turn - 1) % size]
            if turn < size - 1:
                self._exchange(given, theirs := [torch.empty_like(stripe) for stripe in wanted])
                for stripe, other in zip(wanted, theirs, strict=True):
                    stripe.add_(other)
            else:
                self._exchange(given, wanted)

    def _exchange(self, given: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
        """Both at once, or every rank would wait for the next to read."""
        out, into = ([t.view(torch.uint8).numpy().data for t in side if len(t)] for side in (given, wanted))
        patience = time.perf_counter() + POLL_SECONDS
        try:
            while True:
                with suppress(BlockingIOError):
                    _advance(out, self._next.sendmsg(out) if out else 0)
                with suppress(BlockingIOError):
                    if into and not _advance(into, self._previous.recvmsg_into(into)[0]):
                        raise ConnectionError("it was closed")
                if not out and not into:
                    return
                if time.perf_counter() < patience:
                    os.sched_yield()
                else:
                    ready = select.poll()
                    for peer, event, rest in ((self._next, select.POLLOUT, out), (self._previous, select.POLLIN, into)):
                        if rest:
                            ready.register(peer, event)
                    ready.poll()
        except OSError as error:
            raise dist.DistNetworkError(f"A connection of rank {self._rank} broke: {error}") from None


def listen(address: str) -> socket.socket:
    """On a free port of that address alone."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def _accept(listener: socket.socket, word: bytes) -> socket.socket:
    """The caller that knows the word, and no scanner of ports."""
    while True:
        peer = listener.accept()[0]
        peer.settimeout(10)
        with suppress(OSError):
            if peer.recv(len(word), socket.MSG_WAITALL) == word:
                return peer
        peer.close()


def _advance(buffers: list[memoryview], done: int) -> int:
    rest = done
    while buffers and rest >= len(buffers[0]):
        rest -= len(buffers.pop(0))
    if rest:
        buffers[0] = buffers[0][rest:]
    return done
