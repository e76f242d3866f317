"""Runs a user's function here while it is light, and in other processes once it proves heavy.

Where it runs never changes its results, so that choice may follow the clock.
"""

import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from lockstep.datasets import parcels
from lockstep.datasets.forks import Forks
from lockstep.datasets.generators import borrowed

Function = Callable[[Any], Any]

TASKS_AHEAD = 2
# What it costs the caller to send a task away and take its result back.
_SECONDS_A_TASK, _BYTES_A_SECOND = 2e-4, 2e9
_LEAST_SHARE_OF_TIME = 0.1


class Crew(Protocol):
    """Processes that run one function."""

    size: int

    def submit(self, task: Any) -> Callable[[], Any]:
        """Gives a call that waits for the result, which is NotImplemented if the function raised."""

    def close(self) -> None: ...


class Processes(Protocol):
    """A place where a crew can be had."""

    seconds_to_start: float
    local: bool
    """Whether they are on this machine."""

    def start(self, function: Function) -> Crew | None:
        """None if there is no CPU to spare."""


_current: ContextVar[Processes | None] = ContextVar("processes", default=None)


def current() -> Processes:
    """Forks of this process, unless `using` says otherwise."""
    return _current.get() or Forks(TASKS_AHEAD)


@contextmanager
def using(processes: Processes | None) -> Iterator[None]:
    token = _current.set(processes)
    try:
        yield
    finally:
        _current.reset(token)


class Spreader:
    """Keeps its crew from one `map` to the next, until it is closed."""

    def __init__(self, function: Function, processes: Processes) -> None:
        self._function = function
        self._processes: Processes | None = processes
        self._crew: Crew | None = None
        self._saving = 0.0

    def map(self, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """The results in order, with a bounded number made ahead."""
        pending: deque[tuple[Any, Callable[[], Any]]] = deque()
        since = time.perf_counter()
        try:
            for task in tasks:
                if pending and (not self._crew or len(pending) >= TASKS_AHEAD * self._crew.size):
                    done = [self._collect(*pending.popleft()) for _ in range(1 if self._crew else len(pending))]
                else:
                    done = []
                if self._crew:
                    pending.append((task, self._crew.submit(task)))
                else:
                    yield from done
                    done = [self._try_here(task, since)]
                    since = time.perf_counter()
                yield from done
            while pending:
                yield self._collect(*pending.popleft())
        finally:
            if pending:
                self.close()

    def close(self) -> None:
        if self._crew:
            self._crew.close()
        self._crew = None

    def _collect(self, task: Any, wait: Callable[[], Any]) -> Any:
        result = wait() if self._crew else NotImplemented
        if result is not NotImplemented:
            return result
        # Here it raises with its own traceback, or else it needs what only this process has, such as CUDA.
        self.close()
        self._processes = None
        return self._run(task)

    def _try_here(self, task: Any, since: float) -> Any:
        began = time.perf_counter()
        result = self._run(task)
        ended = time.perf_counter()
        if self._processes and ended - began > _LEAST_SHARE_OF_TIME * (ended - since):
            self._saving = max(0.0, self._saving + ended - began - _cost_to_send((task, result)))
            if self._saving > self._processes.seconds_to_start:
                self._crew, self._processes = self._processes.start(self._function), None
        return result

    def _run(self, task: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a crew, since sums are rounded differently with more.
        try:
            with borrowed(0):
                return self._function(task)
        finally:
            torch.set_num_threads(threads)


def spread(function: Function, tasks: Iterable[Any], processes: Processes) -> Iterator[Any]:
    """One `Spreader.map`."""
    spreader = Spreader(function, processes)
    try:
        yield from spreader.map(tasks)
    finally:
        spreader.close()


def _cost_to_send(value: Any) -> float:
    began = time.perf_counter()
    buffers: list[pickle.PickleBuffer] = []
    try:
        parcels.dumps(value, buffers)
    except Exception:
        return float("inf")
    return time.perf_counter() - began + _SECONDS_A_TASK + sum(b.raw().nbytes for b in buffers) / _BYTES_A_SECOND
