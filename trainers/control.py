"""What passes between a start and other terminals, through its directory: how far it is, and a request to stop."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lockstep.datasets.errors import RunFailed
from lockstep.trainers.lock import Lock
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import CannotWrite, Folder

STOP, PULSE = ".stop", "progress.json"
_STOP_SECONDS = 1800.0


@dataclass
class Pulse:
    """The contents of progress.json. No start reads it."""

    step: int | None
    steps: int
    samples_per_second: float | None
    seconds_left: float | None
    time: float
    note: str
    """What holds it up, if it takes no steps."""

    @classmethod
    def read(cls, run: Folder) -> Pulse | None:
        try:
            return cls(**json.loads(run.read(PULSE)))
        except FileNotFoundError, ValueError, TypeError:
            return None

    def write(self, run: Folder) -> None:
        run.write(PULSE, json.dumps(vars(self), indent=2).encode())


@contextmanager
def obeying(folder: Folder, signals: Signals) -> Iterator[None]:
    """Within this, the holder of the lock takes signals and `request_stop` as requests to save and stop."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_look_every(folder)):
            with suppress(OSError):  # The run's own writes report what is wrong.
                if (folder / STOP).is_file:
                    signals.request_stop()

    folder.delete(STOP)
    threading.Thread(target=watch, name="lockstep-stop", daemon=True).start()
    try:
        with signals.catching():
            yield
    finally:
        ended.set()


def request_stop(folder: Folder) -> None:
    """Ask the start that holds the lock to save and end, and wait until it has."""
    lock, deadline = Lock(folder), time.monotonic() + _STOP_SECONDS
    try:
        while lock.is_held():
            if time.monotonic() > deadline:
                raise RunFailed(f"{folder} has not stopped in {_STOP_SECONDS / 60:.0f} minutes. End its process.")
            if not (folder / STOP).is_file:  # A start that has only just begun deletes it.
                folder.write(STOP, b"")
            time.sleep(_look_every(folder))
    finally:
        with suppress(CannotWrite):
            folder.delete(STOP)


def _look_every(folder: Folder) -> float:
    return 0.25 if folder.local else 2.0
