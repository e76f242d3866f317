"""Forks of this process that run a function. They inherit it, so it need not be picklable.

Tasks and results pass through files in memory, so that neither side waits on a full pipe.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch

from lockstep.datasets import memory_files, parcels
from lockstep.datasets.errors import RunFailed
from lockstep.datasets.threads import cores

TASKS_AHEAD = 2
_MOST_FORKS = 32


class Forks:
    """A `Processes`."""

    seconds_to_start = 0.03
    local = True
    at_home = None

    def __init__(self, beside: torch.device | None = None, most: int | None = None) -> None:
        """`beside` is the device that trains meanwhile. Without `most`, there is one for each core."""
        self._size = min(most or cores(), _MOST_FORKS)
        # Training on the CPU uses every core, and its threads wait for each other when one is interrupted.
        self.least_share = 0.5 if beside and beside.type == "cpu" else 0.1
        self._pin = bool(beside and beside.type == "cuda")

    def start(self, function: Callable[[Any], Any]) -> _Crew | None:
        # Elsewhere than on Linux, system libraries do not survive a fork.
        if sys.platform != "linux" or self._size == 1 or multiprocessing.current_process().daemon:
            return None
        return _Crew(function, self._size, self._pin)


def fork(work: Callable[[], None], daemon: bool = True) -> BaseProcess:
    """A child that ends with this process, and leaves signals to it. Unless it is a `daemon`, it may have children
    of its own, and must be killed before this process exits."""

    def run() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # The collector would otherwise touch, and so copy, every inherited page.
        torch.set_num_threads(1)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        work()

    process = multiprocessing.get_context("fork").Process(target=run, daemon=daemon)
    # At exit, multiprocessing would send the SIGTERM that the child ignores, and then wait for it.
    process.terminate = process.kill  # type: ignore[method-assign]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    return process


def how_it_ended(process: BaseProcess) -> str:
    process.join()
    code = process.exitcode or 0
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def died(process: BaseProcess) -> RunFailed:
    how = how_it_ended(process)
    return RunFailed(f"A process that prepared data {how}. It may have run out of memory, or your function crashed.")


class _Crew:
    def __init__(self, function: Callable[[Any], Any], size: int, pin: bool) -> None:
        self.size, self._allocate = size, _pinned if pin else _aligned
        self._receiver = ThreadPoolExecutor(1, thread_name_prefix="lockstep-receiver")
        self._slots = [memory_files.create("lockstep-task") for _ in range(size * TASKS_AHEAD)]
        self._submitted = 0
        self._children: list[tuple[BaseProcess, Connection]] = []
        for _ in range(size):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self._children.append((fork(partial(_serve, function, theirs)), ours))

    def submit(self, task: Any) -> Callable[[], Any]:
        process, connection = self._children[self._submitted % self.size]
        slot = self._slots[self._submitted % len(self._slots)]
        self._submitted += 1

        def talk(call: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return call(*arguments)
            except EOFError, ConnectionError:
                raise died(process) from None

        talk(connection.send, (slot, _write(slot, task)))

        def receive() -> Any:
            return NotImplemented if (size := talk(connection.recv)) is None else _read(slot, size, self._allocate)

        return self._receiver.submit(receive).result

    def close(self) -> None:
        for process, _ in self._children:
            process.kill()
        self._receiver.shutdown(cancel_futures=True)
        for process, connection in self._children:
            process.join()
            connection.close()
        for slot in self._slots:
            os.close(slot)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve(function: Callable[[Any], Any], connection: Connection) -> None:
    while True:
        slot, size = connection.recv()
        try:
            size = _write(slot, function(_read(slot, size, _aligned)))
        except Exception:
            size = None
        sys.stdout.flush()
        connection.send(size)


def _write(slot: int, value: Any) -> int:
    """Gives the size of the table of contents, which comes first."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = parcels.dumps(value, buffers)
    contents = pickle.dumps((pickled, [buffer.raw().nbytes for buffer in buffers]))
    with open(slot, "wb", closefd=False) as file:
        file.seek(0)
        file.writelines([contents, *(buffer.raw() for buffer in buffers)])
    return len(contents)


def _read(slot: int, size: int, allocate: Callable[[int], np.ndarray]) -> Any:
    with open(slot, "rb", closefd=False) as file:
        file.seek(0)
        pickled, sizes = pickle.loads(file.read(size))
        buffers = list(map(allocate, sizes))
        for buffer in buffers:
            file.readinto(buffer.data)
    return parcels.loads(pickled, buffers)


def _aligned(size: int) -> np.ndarray:
    """Aligned as torch's memory is, but in the huge pages that NumPy asks for."""
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


def _pinned(size: int) -> np.ndarray:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
