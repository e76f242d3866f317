"""Finds room for workers on a Ray that is up, waits for it, and notices when there is more."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from lockstep.cluster import autoscaler, nodes, ray_internals
from lockstep.cluster.nodes import Node
from lockstep.cluster.placement import Placement, place
from lockstep.datasets.errors import NoRoom, Refused
from lockstep.trainers.durations import Duration
from lockstep.trainers.options import Options
from lockstep.trainers.writer import Writer

# What the last workers held takes a moment to show as free.
_SETTLE_SECONDS = 2.0
# A new machine has to boot and install packages.
_PATIENCE_FOR_NODES = 3


class Room:
    """All the groups of workers of one caller share it."""

    def __init__(self, options: Options, is_embedded: bool, versions: nodes.Versions | None = None) -> None:
        """`versions` is given if the nodes have been asked already."""
        self._options, self.is_embedded = options, is_embedded
        self._versions = None if is_embedded else versions or nodes.Versions()
        self._named: set[str] = set()
        self._demand: ray_internals.Demand | None = None
        self.has_begun = False
        """Once workers have been placed, too few nodes are a reason to wait, and not to refuse."""
        self.unreserved: dict[object, int] = {}
        """The size of each group that leaves its CPUs to a pipeline, so that Ray counts them as free."""
        self._looking = threading.RLock()

    @cached_property
    def wanted(self) -> Placement:
        """The workers that the cluster could hold, at its largest and with no other jobs. Refuses too many."""
        known = nodes.listed()
        if self._versions:
            alive = [node for node in known if node.is_alive]
            self._versions.await_all(alive)
            if faults := [fault for node in alive if (fault := self._versions.fault(node))]:
                raise Refused(" ".join(faults) + " Install the same on every node; `ray up` does that for its own.")
        return self._fit(known)

    def free(self, say: Callable[[str], None], up: Iterable[str]) -> Placement:
        """The workers, of any number, that could start now. `up` has the node of each that is up."""
        free = self._free_on([node for node in nodes.listed() if node.is_staying], say, up)
        return replace(free, workers=max(0, free.workers - sum(self.unreserved.values())))

    def wait(self, writer: Writer, may_give_up: Callable[[], bool]) -> Placement | None:
        """Ray Train would wait for ever. None means that a stop was requested."""
        least, most = self._options.worker_range
        limit = max(Duration.parse(self._options.hang_after).seconds, _SETTLE_SECONDS)
        gpus, began, told = self.wanted.gpus, time.monotonic(), ""
        while not writer.stop_requested():
            known = nodes.listed()
            staying = [node for node in known if node.is_staying]
            # Not `free`: a sweep's group that restarts would lose its place to the tasks of the others' pipelines.
            free = self._free_on(staying, writer.display.say)
            there = sum(_fitting(node.gpus if gpus else node.cpus, gpus) for node in staying)
            waited = time.monotonic() - began
            # A node that is asked for its versions has to start a process.
            is_settled = waited > _SETTLE_SECONDS * (1 if len(free.nodes) == len(staying) else 3)
            if free.workers >= least and (free.workers >= min(most, there) or is_settled):
                return Placement(min(most, free.workers), gpus, free.nodes)
            if is_settled:
                if not self.has_begun:
                    self._fit(known)  # Machines of an unknown make may have turned out too small.
                are_others = there >= least and len(free.nodes) == len(staying)
                if are_others:
                    cause = f"other jobs leave room for {free.workers} of {Placement(least, gpus)}"
                    way_out = "End those jobs, lower workers"
                else:
                    cause = f"there is room for {free.workers} of {Placement(least, gpus)}{self._awaited(known)}"
                    way_out = "Look at `ray status`, give workers a range"
                if waited > limit * (1 if are_others else _PATIENCE_FOR_NODES) or may_give_up():
                    raise NoRoom(f"After {waited:.0f} s, {cause}. {way_out}, or raise hang_after.")
                if cause != told:
                    writer.announce(f"Waiting for the cluster: {(told := cause)}.")
            self.ask_for(self.wanted.workers)
            time.sleep(0.1 if waited < 10 else 0.5)
        return None

    def ask_for(self, workers: int) -> None:
        """Tell an autoscaler. The request lapses unless it is repeated, and so does not outlive a killed driver."""
        if self._config and "worker_ips" not in self._config["provider"]:
            with self._looking:
                self._demand = self._demand or ray_internals.Demand(self.wanted.resources)
                self._demand.renew(workers)

    def after_loss(self) -> None:
        if self._versions:
            with self._looking:
                self._versions.ask_again()

    def close(self) -> None:
        if self._demand:
            self._demand.cancel()

    @cached_property
    def _config(self) -> dict[str, Any] | None:
        return None if self.is_embedded else autoscaler.configuration(nodes.listed())

    def _fit(self, known: Sequence[Node]) -> Placement:
        most = autoscaler.prospect(self._config, known, self._options.device == "cuda")
        return place(
            self._options, most.cpus, most.gpus, "the cluster at its largest" if most.awaited else "the cluster"
        )

    def _awaited(self, known: Sequence[Node]) -> str:
        if awaited := autoscaler.prospect(self._config, known, False).awaited:
            return f", until {awaited}"
        return ", until a node comes back or joins"

    def _free_on(self, staying: list[Node], say: Callable[[str], None], up: Iterable[str] = ()) -> Placement:
        gpus, usable = self.wanted.gpus, self._usable(staying, say)
        resources, own, count = ray_internals.free_resources(), Counter(up), 0
        for node in usable:
            free = resources.get(node.id, {}).get("GPU" if gpus else "CPU", 0)
            # Ray adds up what our workers leave of each card, though no other fits there.
            count += _fitting(free + own[node.id] * (gpus or 1), gpus) - own[node.id]
        return Placement(count, gpus, tuple(node.id for node in usable))

    def _usable(self, staying: list[Node], say: Callable[[str], None]) -> list[Node]:
        if not (versions := self._versions):
            return staying
        with self._looking:
            answered = [node for node in staying if versions.of(node)]
            for node in answered:
                if (fault := versions.fault(node)) and node.id not in self._named:
                    self._named.add(node.id)
                    say(f"{fault} It gets no workers.")
            return [node for node in answered if not versions.fault(node)]


def _fitting(amount: float, gpus: float) -> int:
    """How many workers fit in so many CPUs or GPUs of one node. No worker spans two cards."""
    amount += 1e-6
    return int(amount) * int(1 / gpus) + int(amount % 1 / gpus) if 0 < gpus < 1 else int(amount)
