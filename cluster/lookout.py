"""Watches the cluster while a job runs: for a host that is lost or about to go, and for room to grow into."""

import time
from collections.abc import Callable, Mapping, Sequence

from lockstep.cluster import nodes
from lockstep.cluster.hangs import format_ranks
from lockstep.cluster.room import Room
from lockstep.datasets.errors import RunFailed

_LOOK_SECONDS = 0.5
# Machines that come together cost one restart.
_STEADY_SECONDS = 4.0


class WorkersLost(RunFailed):
    """A worker died, hung or was cut off. Unlike an error in user code, this is worth another try."""


class Lookout:
    """For one try at a job. It makes no call to the workers."""

    def __init__(self, room: Room, workers: int, most: int, say: Callable[[str], None]) -> None:
        self._room, self._workers, self._most, self._say = room, workers, most, say
        self._look_at = 0.0
        self._spare, self._spare_since = 0, 0.0
        self.change: str | None = None
        """Why the workers should save, and make way for others."""

    def look(self, ranks: Mapping[str, Sequence[int]], may_grow: bool = False, at_once: bool = False) -> None:
        """`ranks` has those on each node. Cheap to call often."""
        now = time.monotonic()
        if self._room.is_embedded or (now < self._look_at and not at_once):
            return
        self._look_at = now + _LOOK_SECONDS
        for node in nodes.listed():
            if node.id in ranks and not node.is_alive:
                with_ranks = f", with {format_ranks(ranks[node.id])}," * bool(ranks[node.id])
                raise WorkersLost(f"the host {node.address}{with_ranks} was lost or cut off.")
            if ranks.get(node.id) and node.is_leaving:
                self.change = f"the host {node.address} has had notice that it will go"
        if may_grow and self._workers < self._most:
            self._room.ask_for(self._room.wanted.workers)
            free = self._room.free(self._say, (node for node in ranks for _ in ranks[node])).workers
            if (spare := min(free, self._most - self._workers)) != self._spare:
                self._spare, self._spare_since = spare, now
            if spare and now > self._spare_since + _STEADY_SECONDS:
                self.change = self.change or f"there is room for {spare} more worker{'s' * (spare > 1)}"
