"""The groups of workers of a sweep: as many as there is room for, at the start and later."""

import time
from collections.abc import Callable
from dataclasses import replace

from lockstep.cluster.placement import Placement
from lockstep.cluster.room import Room
from lockstep.cluster.supervisor import Supervisor

_LOOK_SECONDS = 2.0


class Groups:
    """The caller closes the supervisors that it is given."""

    def __init__(self, room: Room, most: int, make: Callable[[Callable[[], bool]], Supervisor]) -> None:
        self._room, self._most, self._make = room, most, make
        self._open: list[Supervisor] = []
        self._look_at = 0.0

    @property
    def each(self) -> Placement:
        return self._room.wanted

    def more(self, say: Callable[[str], None]) -> list[Supervisor]:
        """Those that can start now. The first call gives one even if it will have to wait."""
        self._open = [supervisor for supervisor in self._open if not supervisor.is_closed]
        if time.monotonic() < self._look_at or (self._open and self._room.is_embedded):
            return []
        self._look_at = time.monotonic() + _LOOK_SECONDS
        self._room.ask_for(self._most * self.each.workers)
        if not all(supervisor.is_warm for supervisor in self._open):  # What they will take still shows as free.
            return []
        free = self._room.free(say, (node for supervisor in self._open for node in supervisor.nodes))
        count = min(self._most - len(self._open), free.workers // self.each.workers)
        new = [self._make(self._any_is_warm) for _ in range(max(count, not self._open))]
        for supervisor in new[:count]:
            supervisor.warm_up(replace(free, workers=self.each.workers))
        self._open += new
        return new

    def _any_is_warm(self) -> bool:
        return any(supervisor.is_warm for supervisor in self._open)
