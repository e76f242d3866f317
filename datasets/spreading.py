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
from lockstep.datasets.forks import TASKS_AHEAD, Forks
from lockstep.datasets.generators import borrowed

Function = Callable[[Any], Any]

# What it costs the caller to send a task away and take its result back.
_SECONDS_A_TASK, _BYTES_A_SECOND = 2e-4, 2e9


class Crew(Protocol):
    """Processes that run one function."""

    size: int

    def submit(self, task: Any) -> Callable[[], Any]:
        """Gives a call that waits for the result, which is NotImplemented if the function raised."""

    def close(self) -> None: ...


class Processes(Protocol):
    """A place where a crew can be had."""

    seconds_to_start: float
    least_share: float
    """Of the caller's time that a function must take to be worth moving."""
    local: bool
    """Whether they are on this machine."""

    @property
    def at_home(self) -> Processes | None:
        """Those on the machine that started the job, if that is another. It may have files that this one lacks."""

    def start(self, function: Function) -> Crew | None:
        """None if there is no CPU to spare."""


_current: ContextVar[Processes | None] = ContextVar("processes", default=None)


def current() -> Processes:
    """Forks of this process, unless `using` says otherwise."""
    return _current.get() or Forks()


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
        self._home = processes.at_home
        self._crew: Crew | None = None
        self._saving = 0.0
        self._cost = 0.0

    def map(self, tasks: Iterable[Any]) -> Generator[Any]:
        """The results in order, with a bounded number made ahead."""
        pending: deque[tuple[Any, Crew, Callable[[], Any]]] = deque()
        since = time.perf_counter()
        try:
            for task in tasks:
                done = []
                # After a failure the crew is gone, and what it still had comes first.
                while len(pending) >= (TASKS_AHEAD * self._crew.size if self._crew else 1):
                    done.append(self._collect(*pending.popleft()))
                if self._crew:
                    pending.append((task, self._crew, self._crew.submit(task)))
                else:
                    done.append(self._try_here(task, since))
                    since = time.perf_counter()
                yield from done
            while pending:
                yield self._collect(*pending.popleft())
        finally:
            if pending:
                self.close()

    def start_crew(self) -> None:
        if self._processes:
            self._crew, self._processes = self._processes.start(self._function), None

    def close(self) -> None:
        if self._crew:
            self._crew.close()
        self._crew = None

    def _collect(self, task: Any, crew: Crew, wait: Callable[[], Any]) -> Any:
        result = (wait if crew is self._crew else self._crew.submit(task))() if self._crew else NotImplemented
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
        if self._processes:
            gain = ended - began - self._processes.least_share * (ended - since)
            if gain > _SECONDS_A_TASK:
                self._cost = self._cost or _cost_to_send((task, result))
            # One slow call proves nothing: it may have made imports, or met the garbage collector.
            self._saving = max(0.0, self._saving + min(gain - self._cost, 0.4 * self._processes.seconds_to_start))
            if self._saving > self._processes.seconds_to_start:
                self.start_crew()
        return result

    def _run(self, task: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a crew, since sums are rounded differently with more.
        try:
            with borrowed(0):
                return self._function(task)
        except Exception:
            if (result := self._move_home(task)) is NotImplemented:
                raise
            return result
        finally:
            torch.set_num_threads(threads)

    def _move_home(self, task: Any) -> Any:
        """Libraries report a missing file in many ways, so any error is worth one try where the files are."""
        self._processes = None
        self._crew = self._home.start(self._function) if self._home else None
        return self._crew.submit(task)() if self._crew else NotImplemented


def spread(function: Function, tasks: Iterable[Any], processes: Processes, is_heavy: bool = False) -> Iterator[Any]:
    """One `Spreader.map`."""
    spreader = Spreader(function, processes)
    try:
        if is_heavy:
            spreader.start_crew()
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
