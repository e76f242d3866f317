"""The history again, as TensorBoard reads it."""

import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from lockstep.trainers import history
from lockstep.trainers.storage import Folder, writing

_SUFFIX = ".lockstep"


class Board:
    """Each start replaces the event file with one made from the history, so the two cannot disagree."""

    def __init__(self, run: Folder) -> None:
        self._folder = run / "tensorboard"
        for name in self._folder.entries():
            if name.endswith(_SUFFIX):
                self._folder.delete(name)
        self._records = RecordWriter(self._folder.stream(f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for row in history.as_rows(history.read(run)):
            self.add(row)

    def add(self, row: history.Row) -> None:
        event = Event(wall_time=row.time, step=row.step)
        event.summary.value.add(tag=f"{row.split}/{row.name}", simple_value=row.value)
        self._write(event)

    def close(self) -> None:
        with writing(str(self._folder)):
            self._records.close()

    def _write(self, event: Event) -> None:
        with writing(str(self._folder)):
            self._records.write(event.SerializeToString())
