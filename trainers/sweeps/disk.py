"""Bounds the size of a sweep by deleting the checkpoints of its worst trials."""

import heapq
from collections.abc import Callable
from contextlib import suppress

from lockstep.trainers import checkpoints
from lockstep.trainers.lock import InUse, Lock
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.ledger import Trial, merit

ALWAYS_KEPT = 3


class Disk:
    """The best `ALWAYS_KEPT` settings keep theirs at any size."""

    def __init__(self, sweep: Folder, max_gb: float, monitor: Monitor, say: Callable[[str], None]) -> None:
        self._sweep, self._max_gb, self._monitor, self._say = sweep, max_gb, monitor, say
        self._worst_first: list[tuple[list[float], list[Trial]]] = []
        self._bytes = 0
        self._has_said = False

    def add(self, setting: list[Trial]) -> None:
        """The trials of a setting, once all have ended."""
        if size := sum(trial.bytes for trial in setting):
            self._bytes += size
            heapq.heappush(self._worst_first, ([-part for part in merit(setting, self._monitor)], setting))
        while self._bytes > self._max_gb * 1e9 and len(self._worst_first) > ALWAYS_KEPT:
            if not self._has_said:
                self._has_said = True
                self._say(f"The checkpoints exceed max_gb={self._max_gb:g}, so the worst trials lose theirs.")
            for trial in heapq.heappop(self._worst_first)[1]:
                self._delete(trial)

    def _delete(self, trial: Trial) -> None:
        """One that somebody has continued, or is continuing, is no longer the sweep's alone."""
        run = self._sweep / trial.name
        with suppress(InUse), Lock(run, contested=False).hold():
            folders = checkpoints.folders(run)
            if not folders or int(folders[-1].name.partition("-")[2]) <= (trial.step or 0):
                for folder in folders:
                    checkpoints.delete(folder)
        self._bytes -= trial.bytes
        trial.bytes = 0
        trial.write(self._sweep)
