"""Where a worker writes the large files of checkpoints, for the holder of the lock to move into the run.

Each job of a group of workers has an inbox of its own, which is deleted before another group starts. A worker that was
cut off then finds no place to write, and nobody is left to move what it had begun.
"""

import dataclasses
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from lockstep.trainers.events import Delivered, Snapshot
from lockstep.trainers.storage import CannotWrite, Folder

NAME = "incoming"
LEAST_BYTES = 1 << 20
"""Smaller files are cheaper to send along with their event."""
_MOST_OBJECT_BYTES = 5 * 10**9
"""S3 moves no larger object in one request."""
_TICKET = "open"


@dataclass(frozen=True)
class Inbox:
    folder: Folder

    @property
    def is_open(self) -> bool:
        """Not if it was closed, or lies where this machine cannot see it."""
        try:
            return (self.folder / _TICKET).is_file
        except OSError:
            return False

    def deliver(self, snapshot: Snapshot) -> Snapshot:
        """The same, less the bytes that could be written here. The rest are left for the driver to write."""
        return dataclasses.replace(snapshot, files={name: self._put(data) for name, data in snapshot.files.items()})

    def _put(self, data: np.ndarray | Delivered) -> np.ndarray | Delivered:
        assert isinstance(data, np.ndarray)
        suits = len(data) >= LEAST_BYTES and (self.folder.local or len(data) <= _MOST_OBJECT_BYTES)
        if suits and self.is_open:
            name = uuid.uuid4().hex
            with suppress(CannotWrite):
                self.folder.write(name, data.data, create=False)
                if self.is_open:
                    return Delivered(f"{self.folder.path}/{name}", len(data), zlib.crc32(data.data))
                self.folder.delete(name)  # An object store takes a file whose folder has gone.
        return data


@contextmanager
def opened(directory: Folder | None) -> Iterator[Inbox | None]:
    """A new inbox in the directory of a run or a sweep."""
    if directory is None:
        yield None
        return
    folder = directory / NAME / uuid.uuid4().hex
    folder.write(_TICKET, b"")
    try:
        yield Inbox(folder)
    finally:
        _close(folder)


def close_all(directory: Folder) -> None:
    """For the holder of the lock, whose forerunner may have left workers behind."""
    for name in (directory / NAME).entries():
        _close(directory / NAME / name)


def _close(folder: Folder) -> None:
    with suppress(CannotWrite):  # What is left does no harm, and the next start deletes it.
        folder.delete(_TICKET)
        folder.delete_all()
