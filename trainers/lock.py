"""One writer to a run directory at a time. The lock of a killed run blocks nobody."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from lockstep.datasets import retries
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.trainers.storage import Folder, writing

NAME = ".lock"
_RENEW_SECONDS = 2.0
_LEASE_SECONDS = 15.0


class InUse(Refused):
    """Another start holds the lock."""


class Lock:
    """On a disk, the kernel's lock on a file. In an object store, a lease that its holder keeps renewing."""

    def __init__(self, folder: Folder, contested: bool = True) -> None:
        """It is not `contested` if the caller holds a lock that any rival would need too, as a sweep does."""
        self._folder, self._contested = folder, contested
        self._holder = uuid.uuid4().hex

    def hold(self) -> AbstractContextManager[None]:
        return self._flock() if self._folder.local else self._lease()

    def is_held(self) -> bool:
        """Whether any process holds it."""
        if not self._folder.local:
            return time.time() - self._read_lease()[1] < _LEASE_SECONDS
        try:
            with open(f"{self._folder.path}/{NAME}", "rb") as file:
                return not _try_flock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def status(self, recorded: Callable[[], str]) -> str:
        """Of the run or the sweep. `recorded` is read second, or a start that ended between would pass for killed."""
        if self.is_held():
            return "running"
        return "killed" if (status := recorded()) == "running" else status

    def check(self) -> None:
        """Raise if a lease ran out, during a long pause, and another start has taken it."""
        if not self._folder.local and self._read_lease()[0] != self._holder:
            raise RunFailed(f"Another start has taken over {self._folder}, so this one has stopped.")

    @contextmanager
    def _flock(self) -> Iterator[None]:
        self._folder.create()
        with writing(str(self._folder)):
            descriptor = os.open(f"{self._folder.path}/{NAME}", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # A reader holds the lock for an instant to see whether the run is alive.
            deadline = time.monotonic() + 0.5
            while not _try_flock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise self._in_use()
                time.sleep(0.02)
            _held.add(descriptor)
            yield
        finally:
            _held.discard(descriptor)
            os.close(descriptor)

    @contextmanager
    def _lease(self) -> Iterator[None]:
        # Watching for a renewal needs no agreement between clocks.
        seen, deadline = self._read_lease(), time.monotonic() + _LEASE_SECONDS
        while seen[0] and time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 4)
            if self._read_lease() != seen:
                raise self._in_use()
        self._write_lease()
        if self._contested:
            time.sleep(_RENEW_SECONDS / 2)  # Of two starts at the same moment, the later write wins.
        if self._read_lease()[0] != self._holder:
            raise self._in_use()

        released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(released,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(RunFailed, OSError):
                self.check()
                self._folder.delete(NAME)

    def _renew(self, released: threading.Event) -> None:
        retries.guard.set(self.check)
        while not released.wait(_RENEW_SECONDS):
            with suppress(RunFailed, OSError):  # The run's own writes report what is wrong.
                self.check()
                self._write_lease()

    def _write_lease(self) -> None:
        # Of a fixed length: a read asks for the size first, and a renewal may come before it gets the bytes.
        self._folder.write(NAME, f"{self._holder} {time.time():017.6f}".encode())

    def _read_lease(self) -> tuple[str, float]:
        try:
            holder, _, renewed = self._folder.read(NAME).decode().partition(" ")
        except FileNotFoundError:
            return "", 0.0
        return holder, float(renewed or 0)

    def _in_use(self) -> InUse:
        return InUse(f"{self._folder} is in use: another start is running there. Stop it, or use another dir.")


def _try_flock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


_held: set[int] = set()


def _let_go_in_child() -> None:
    """A process that user code forks would otherwise keep the lock after the run is killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
