"""Runs users' heavy functions of data in actors all over the cluster."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import ray
import torch

from lockstep.cluster import nodes
from lockstep.cluster.placement import Remote
from lockstep.cluster.shipping import Shipped
from lockstep.datasets import parcels
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.trainers.tracebacks import WorkerTraceback

_MOST_ACTORS = 64
_RESTARTS = 3


class Actors(Remote):
    """A `Processes`, with this caller's share of the CPUs that training leaves."""

    def __init__(self, trainer_class: type, taken: int = 0, callers: int = 1, home: str | None = None) -> None:
        """`home` is the ID of the driver's node."""
        self._trainer_class, self._taken, self._callers, self._home = trainer_class, taken, callers, home
        self._node: str | None = None

    @property
    def at_home(self) -> Actors | None:
        if self._home in (None, nodes.own_id()):
            return None
        there = Actors(self._trainer_class, callers=self._callers)
        there._node = self._home
        return there

    def start(self, function: Callable[[Any], Any]) -> _Crew | None:
        spare = nodes.cpus(self._node) - self._taken
        # A crew of one does no more than its caller could, but the caller can train meanwhile.
        size = min(max(spare // self._callers, bool(self._node)), _MOST_ACTORS)
        try:
            return _Crew(Shipped.of(function, self._trainer_class), size, self._node) if size > 0 else None
        except Refused:  # What cannot be pickled runs where it is.
            return None


class _Crew:
    def __init__(self, function: Shipped, size: int, node: str | None) -> None:
        self.size, self._is_at_home = size, node is not None
        # They take no CPU, which Ray Train's workers may all hold, and are limited by number instead.
        actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD", max_restarts=_RESTARTS, max_task_retries=_RESTARTS)
        self._function = ray.put(function)
        remote: Any = actor(_Member)
        self._actors = [remote.options(label_selector=node and {nodes.NODE_ID: node}).remote() for _ in range(size)]
        self._submitted = 0

    def submit(self, task: Any) -> Callable[[], Any]:
        result = self._actors[self._submitted % self.size].run.remote([self._function], _pack(task))
        self._submitted += 1

        def wait() -> Any:
            try:
                return parcels.loads(*ray.get(result))
            except ray.exceptions.RayTaskError as error:
                if self._is_at_home:  # The caller could only fail for want of the files.
                    raise error.cause from WorkerTraceback(error.traceback_str)
                return NotImplemented
            except ray.exceptions.RayError as error:
                raise RunFailed(f"A process that prepared data kept dying: {error}") from None

        return wait

    def close(self) -> None:
        for actor in self._actors if ray.is_initialized() else ():  # Otherwise the call would start a new Ray.
            with suppress(ray.exceptions.RayError):
                ray.kill(actor)


class _Member:
    def __init__(self) -> None:
        self._function: Callable[[Any], Any] | None = None

    def run(self, function: list[ray.ObjectRef], task: tuple[bytes, list[np.ndarray]]) -> Any:
        if self._function is None:
            torch.set_num_threads(1)
            self._function = ray.get(function[0]).unpack()
        assert self._function
        return _pack(self._function(parcels.loads(*task)))


def _pack(value: Any) -> tuple[bytes, list[np.ndarray]]:
    buffers: list[pickle.PickleBuffer] = []
    return parcels.dumps(value, buffers), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
