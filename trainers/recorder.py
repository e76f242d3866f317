"""Writes what the loop sends into the run directory, behind the loop."""

import dataclasses
import time

import numpy as np

from lockstep.datasets import retries
from lockstep.trainers import record as run_json
from lockstep.trainers.board import Board
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.display import Display
from lockstep.trainers.events import Advanced, Event, Logged, Measured, Profiled, Shown, Snapshot, Started
from lockstep.trainers.history import USAGE, HistoryWriter, Row
from lockstep.trainers.keeper import Keeper
from lockstep.trainers.lock import Lock
from lockstep.trainers.record import Record
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import Folder
from lockstep.trainers.writer import Writer

_FLUSH_SECONDS = 2.0


class Recorder(Writer):
    """In the process that holds the lock."""

    restart_point = " from the latest checkpoint"

    def __init__(
        self, run: Folder, lock: Lock, record: Record, keeper: Keeper, display: Display, signals: Signals | None
    ) -> None:
        super().__init__(display, signals)
        self.started = False
        """Whether the loop has accepted the checkpoint. Until then, an earlier run stays as it was."""
        self._folder, self._lock, self._record, self._keeper = run, lock, record, keeper
        self.directory, self.method = run, " with FSDP" if record.options["shard"] else " with DDP"
        self._board: Board | None = None
        self._usage: HistoryWriter | None = None
        self._flush_at = self._pulse_at = 0.0
        self._usage_at = time.monotonic() + _FLUSH_SECONDS
        self._submit(retries.guard.set, lock.check)

    def send(self, event: Event) -> None:
        self.check()
        if isinstance(event, Started):
            self.started = True
            self._record.inputs["pads"] = event.pads
            self._record.fields["micro_batch"] = event.micro_batch
            self._record_file = {run_json.NAME: np.frombuffer(self._record.text(), np.uint8)}
            self._submit(self._rewind).result()
            self.check()
        elif isinstance(event, Logged):
            self._submit(self._log, event)
        elif isinstance(event, Measured):
            self._submit(self._measure, event)
        elif isinstance(event, Profiled):
            self._submit((self._folder / "profile").write, event.name, event.data)
        elif isinstance(event, Shown):
            self._submit(self._show, event)
        elif isinstance(event, Snapshot):
            self._saving = self._submit(self._save, event)
        self.display.show(event)
        if isinstance(event, Advanced) and time.monotonic() > self._pulse_at:
            self._note()

    def announce(self, line: str) -> None:
        super().announce(line)
        self._note(line)
        self._pulse_at = 0.0

    def latest(self) -> Checkpoint | None:
        """The latest checkpoint, once any that is being written is whole."""
        self.wait_until_saved()
        return self._keeper.latest

    def close(self) -> None:
        if self.started:
            self._submit(self._flush)
            if self._usage:
                self._submit(self._usage.flush)
            self._note()
        self.drain()
        if self._board:
            self._board.close()
        super().close()

    def _note(self, line: str = "") -> None:
        self._pulse_at = time.monotonic() + _FLUSH_SECONDS
        if pulse := self.display.pulse(line):
            self._submit(pulse.write, self._folder)

    def _rewind(self) -> None:
        """Make the directory what it was at the checkpoint that the loop starts from."""
        self._lock.check()
        self._record.write(self._folder)
        self._keeper.check_writable()
        self._keeper.clear_broken()
        latest = self._keeper.latest
        self._history = HistoryWriter(self._folder, latest.history_rows if latest else 0)
        self._usage = self._usage or HistoryWriter(self._folder, None, USAGE)
        self._usage.flush()
        if self._board:
            self._board.close()
        self._board = Board(self._folder, latest.step if latest else -1)

    def _log(self, event: Logged) -> None:
        assert self._board
        for split, values in event.splits.items():
            for name, value in values.items():
                row = Row(event.step, event.epoch, event.time, split, name, value)
                self._history.add(row)
                self._board.add(row)
        if time.monotonic() > self._flush_at:
            self._flush()

    def _measure(self, event: Measured) -> None:
        assert self._board and self._usage
        for name, value in event.values.items():
            row = Row(event.step, event.epoch, event.time, USAGE, name, value)
            self._usage.add(row)
            self._board.add(row)
        if time.monotonic() > self._usage_at:  # A sweep's short trials write it once.
            self._lock.check()
            self._usage.flush()

    def _show(self, event: Shown) -> None:
        assert self._board
        self._board.show(event)

    def _save(self, snapshot: Snapshot) -> None:
        self._flush()  # A checkpoint must never be ahead of the history.
        fields, keep = self._record.fields, self._record.options["keep"]
        snapshot = dataclasses.replace(snapshot, files={**snapshot.files, **self._record_file})
        self._keeper.save(snapshot, self._history.rows, fields["monitor"], keep, bool(fields["rollbacks"]))

    def _flush(self) -> None:
        self._lock.check()
        self._history.flush()
        self._flush_at = time.monotonic() + _FLUSH_SECONDS
