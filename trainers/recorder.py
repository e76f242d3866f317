"""Writes what the loop sends into the run directory, behind the loop."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lockstep.trainers.board import Board
from lockstep.trainers.display import Display
from lockstep.trainers.events import Event, Logged, Snapshot, Started
from lockstep.trainers.history import HistoryWriter, Row
from lockstep.trainers.keeper import Keeper
from lockstep.trainers.lock import Lock
from lockstep.trainers.loop import Resume
from lockstep.trainers.record import Record
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import Folder

_FLUSH_SECONDS = 2.0


class Recorder:
    """The loop's `Link` in the process that holds the lock. One thread does all the writing, in order."""

    def __init__(
        self, run: Folder, lock: Lock, record: Record, keeper: Keeper, display: Display, signals: Signals
    ) -> None:
        self.folder, self.display, self.signals = run, display, signals
        self.started = False
        """Whether the loop has accepted the checkpoint. Until then, an earlier run stays as it was."""
        self._lock, self._record, self._keeper = lock, record, keeper
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="lockstep-writer")
        self._saving: Future[None] | None = None
        self._failure: BaseException | None = None
        self._board: Board | None = None
        self._flush_at = 0.0

    def send(self, event: Event) -> None:
        self.check()
        if isinstance(event, Started):
            self.started = True
            self._submit(self._rewind).result()
            self.check()
        elif isinstance(event, Logged):
            self._submit(self._log, event)
        elif isinstance(event, Snapshot):
            self._saving = self._submit(self._save, event)
        self.display.show(event)

    def wait_until_saved(self) -> None:
        if self._saving:
            self._saving.result()
        self.check()

    def stop_requested(self) -> bool:
        return self.signals.received is not None

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def when_saved(self, callback: Callable[[], None]) -> None:
        """Call back, from the writing thread, once all that was sent so far is written."""
        self._submit(callback)

    def drain(self) -> None:
        """Wait until all that was sent so far is written, or has failed."""
        self._submit(lambda: None).result()

    def check(self) -> None:
        """Raise if a write has failed."""
        if self._failure:
            raise self._failure

    def resume(self) -> Resume | None:
        """The latest checkpoint, once any that is being written is whole."""
        self.wait_until_saved()
        latest = self._keeper.latest
        return Resume(latest.standing, latest.read_all()) if latest else None

    def close(self) -> None:
        """Finish writing."""
        if self.started:
            self._submit(lambda: self._history.flush())
        self._writer.shutdown()
        if self._board:
            self._board.close()
        self.check()

    def _submit(self, write: Callable[..., None], *args: Any) -> Future[None]:
        def guarded() -> None:
            try:
                if not self._failure:
                    write(*args)
            except Exception as error:
                self._failure = error

        return self._writer.submit(guarded)

    def _rewind(self) -> None:
        """Make the directory what it was at the checkpoint that the loop starts from."""
        self._record.write(self.folder)
        self._keeper.check_writable()
        self._keeper.clear_broken()
        latest = self._keeper.latest
        self._history = HistoryWriter(self.folder, latest.history_rows if latest else 0)
        if self._board:
            self._board.close()
        self._board = Board(self.folder)

    def _log(self, event: Logged) -> None:
        assert self._board
        for split, values in event.splits.items():
            for name, value in values.items():
                row = Row(event.step, event.epoch, event.time, split, name, value)
                self._history.add(row)
                self._board.add(row)
        if time.monotonic() > self._flush_at:
            self._flush()

    def _save(self, snapshot: Snapshot) -> None:
        self._flush()  # A checkpoint must never be ahead of the history.
        self._keeper.save(snapshot, self._history.rows, self._record.fields["monitor"], self._record.options["keep"])

    def _flush(self) -> None:
        self._lock.check()
        self._history.flush()
        self._flush_at = time.monotonic() + _FLUSH_SECONDS
