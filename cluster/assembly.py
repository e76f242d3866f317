"""Joins the files that the ranks of a sharded run send into one checkpoint."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from lockstep.trainers.events import Snapshot


class Assembly:
    """Rank 0's events keep their order, so those after its snapshot wait with it for the other ranks' files."""

    def __init__(self) -> None:
        self._waiting: deque[Any] = deque()
        self._parts: defaultdict[int, deque[Snapshot]] = defaultdict(deque)

    def add(self, event: Any) -> list[Any]:
        """Gives the events that can now be written."""
        (self._parts[event.rank] if isinstance(event, Snapshot) and event.rank else self._waiting).append(event)
        ready = []
        while self._waiting:
            others = range(1, self._waiting[0].ranks) if isinstance(self._waiting[0], Snapshot) else range(0)
            if not all(self._parts[rank] for rank in others):
                break
            first = self._waiting.popleft()
            for rank in others:
                first = replace(first, files={**first.files, **self._parts[rank].popleft().files})
            ready.append(first)
        return ready
