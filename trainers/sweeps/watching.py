"""Sees which of a Trainer's attributes its code reads, and so what trials can share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lockstep.trainers.trainer import Trainer

EVERYTHING = "__dict__"
"""Stands for all attributes, as when the Trainer is pickled or copied."""

_HARMLESS = ("lockstep.", "functools")  # The second is where a cached property keeps its value.
_watchers: dict[int, Callable[[str], None]] = {}


@contextmanager
def watching(trainer: Trainer, read: Callable[[str], None]) -> Iterator[None]:
    """Within this, `read` is told the name of each attribute before it is read."""
    # On the base class, since a class of the Trainer's own would change the digests of its methods.
    _watchers[id(trainer)] = read
    Trainer.__getattribute__ = _read  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del _watchers[id(trainer)]
        if not _watchers:
            del Trainer.__getattribute__


def _read(trainer: Trainer, name: str) -> Any:
    if watcher := _watchers.get(id(trainer)):
        if name == "__reduce_ex__":
            watcher(EVERYTHING)
        elif name != "__dict__" or not sys._getframe(1).f_globals.get("__name__", "").startswith(_HARMLESS):
            watcher(name)
    return object.__getattribute__(trainer, name)
