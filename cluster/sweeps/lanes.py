"""Where lanes run: in forks of this process, or in threads that each have a group of Ray Train workers."""

import ctypes
import gc
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from typing import Any, Self

import torch

from lockstep.cluster.launcher import Launcher
from lockstep.cluster.sweeps.lane import Lane
from lockstep.cluster.sweeps.messages import Assignment
from lockstep.cluster.sweeps.plan import ABORT, Plan
from lockstep.cluster.sweeps.stock import Stock
from lockstep.datasets import forks, importing
from lockstep.datasets.feed import Here
from lockstep.datasets.threads import cores
from lockstep.trainers.display import printing_to
from lockstep.trainers.group import Group
from lockstep.trainers.tasks import Rank


class Lanes:
    """As many as fit, up to `most`."""

    def __init__(self, plan: Plan, launcher: Launcher, most: int, first: Stock, say: Callable[[str], None]) -> None:
        self._plan, self._say, local = plan, say, launcher.local
        self._opened: list[Handle] = []
        if local and local.workers == 1 and _can_fork(plan, first):
            importing.quickly("torch._dynamo")  # Every optimizer does, which takes seconds.
            self._forks, self._groups = min(most, cores()), None
            each, place = local, "in forks of this process"
        else:
            self._groups = launcher.groups(most, plan.folder / "logs")
            each, place = self._groups.each, "on an embedded Ray" if local else "on the Ray cluster"
        self.where = f"each on {each}{f' with {each.gpus:g} of a GPU' * (0 < each.gpus < 1)}, {place}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._plan.order[0] = ABORT
        for lane in self._opened:
            lane.hang_up()
        for lane in self._opened:
            lane.join()

    def more(self) -> list[Handle]:
        """At first at least one, and then those that a cluster has gained room for."""
        new: list[Handle]
        if self._groups:
            new = [OnRay(self._plan, supervisor) for supervisor in self._groups.more(self._say)]
        else:
            new = [Forked(self._plan, max(1, cores() // self._forks)) for _ in range(self._forks - len(self._opened))]
        self._opened += new
        return new


def _can_fork(plan: Plan, stock: Stock) -> bool:
    """No fork can use CUDA or a connection to an object store. Elsewhere than on Linux, libraries break in one."""
    origins = [pointer.folder for pointer in (plan.options.fork, stock.built.init_from) if pointer]
    streamed = [split.source for split in stock.splits.values() if split.is_streamed]
    is_local = all(place.local for place in (plan.folder, *origins, *streamed))
    return is_local and sys.platform == "linux" and not torch.cuda.device_count()


class Handle:
    """The dispatcher's end of a lane."""

    connection: Connection

    def __init__(self, plan: Plan) -> None:
        self._plan, self._pulse = plan, RawValue(ctypes.c_uint64)

    def assign(self, assignment: Assignment, stock: Stock) -> None:
        raise NotImplementedError

    def touch(self) -> None:
        """Count the present as progress."""
        self._pulse.value += 1

    def seconds_silent(self) -> float:
        """How long it has been found to make no progress."""
        return 0.0

    def renew(self) -> str:
        """Have the next assignment start in a new process. Says how the old one ended."""
        return "ended"

    def hang_up(self) -> None:
        raise NotImplementedError

    def join(self) -> None:
        """Wait until it has freed its workers."""


class Forked(Handle):
    """It inherits the Trainer and the rows, and so is forked again for data that was read later."""

    def __init__(self, plan: Plan, threads: int) -> None:
        super().__init__(plan)
        self._threads = threads
        self._process: BaseProcess | None = None
        self._inherited: set[int] = set()

    def assign(self, assignment: Assignment, stock: Stock) -> None:
        if not stock.supply:
            stock.supply = Here(stock.splits, known=stock.held)
            stock.held = stock.supply.resident
        if not self._process or stock.number not in self._inherited or not self._process.is_alive():
            self.renew()
            self._inherited = {number for number, other in self._plan.stocks.items() if other.supply}
            self.connection, theirs = multiprocessing.Pipe()
            with theirs:
                self._process = forks.fork(lambda: self._serve(theirs), daemon=False)
        self._seen = (-1, time.monotonic())
        self.connection.send(assignment)

    def seconds_silent(self) -> float:
        if self._pulse.value != self._seen[0]:
            self._seen = (self._pulse.value, time.monotonic())
        return time.monotonic() - self._seen[1]

    def renew(self) -> str:
        process, self._process = self._process, None
        if not process:
            return "ended"
        process.kill()
        self.connection.close()
        return forks.how_it_ended(process)

    def hang_up(self) -> None:
        self.renew()

    def _serve(self, connection: Connection) -> None:
        lane, cpu = Lane(self._plan, connection, self._carry, self._pulse), torch.device("cpu")

        def work() -> None:
            torch.set_num_threads(self._threads)
            for stock in self._plan.stocks.values():
                if stock.supply:
                    stock.supply.processes = forks.Forks(cpu, self._threads)
            with printing_to(lane.say):
                lane.serve()

        # A new thread gets a new OpenMP team. The forking thread would wait for ever for the one that it had.
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    @staticmethod
    def _carry(stock: Stock, task: Callable[[], Any], lane: Any) -> Any:
        gc.collect()  # The last trial's model may be in a cycle of references.
        return task().run(Rank(stock.built, stock.splits, stock.supply, Group(torch.device("cpu")), lane))


class OnRay(Handle):
    """Its supervisor finds hangs, and replaces lost workers."""

    def __init__(self, plan: Plan, supervisor: Any) -> None:
        super().__init__(plan)
        self._supervisor = supervisor
        self.connection, theirs = multiprocessing.Pipe()
        self._thread = threading.Thread(target=self._serve, args=(theirs,), name="lockstep-lane", daemon=True)
        self._thread.start()

    def assign(self, assignment: Assignment, stock: Stock) -> None:
        from lockstep.cluster import reader

        if not stock.supply:
            stock.supply = reader.store(stock.splits, lambda: False, stock.held)
            stock.held = stock.supply.blocks
        self.connection.send(assignment)

    def hang_up(self) -> None:
        self.connection.close()

    def join(self) -> None:
        self._thread.join()

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(OSError):
            try:
                Lane(self._plan, connection, self._carry, self._pulse).serve()
            finally:
                self._supervisor.close()

    def _carry(self, stock: Stock, task: Callable[[], Any], lane: Any) -> Any:
        return self._supervisor.run(stock.built, stock.splits, task, lane, stock.supply)
