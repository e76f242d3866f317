"""A run directory, opened for reading."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from lockstep.trainers import checkpoints, history
from lockstep.trainers.checkpoints import Checkpoint, Damaged, Unfinished
from lockstep.trainers.lock import Lock
from lockstep.trainers.ranking import ranked
from lockstep.trainers.record import Record
from lockstep.trainers.storage import Folder


class Run:
    """A run, finished or still training. Needs no Ray and no user code, and each attribute reads afresh."""

    def __init__(self, dir: str | os.PathLike[str] | Folder) -> None:
        self.folder = dir if isinstance(dir, Folder) else Folder.at(dir)
        self._verified: set[Checkpoint] = set()
        Record.read(self.folder)

    def __repr__(self) -> str:
        return f"Run({self.dir!r}, status={self.status!r})"

    @property
    def dir(self) -> str:
        """The run directory, as a path or URI."""
        return str(self.folder)

    @property
    def fields(self) -> dict[str, Any]:
        """The Trainer's fields, with the `micro_batch` in use."""
        return Record.read(self.folder).fields

    @property
    def classes(self) -> dict[str, list[Any]]:
        """For each column of class indices, the names in order of index."""
        return Record.read(self.folder).classes

    @property
    def scales(self) -> dict[str, dict[str, Any]]:
        """For each standardized column, the "mean" and "std" of the training rows."""
        return Record.read(self.folder).scales

    @property
    def data(self) -> dict[str, dict[str, Any]]:
        """For each data set, its "rows", "fingerprint" and "window", and how many bad rows were "skipped"."""
        return Record.read(self.folder).data

    @property
    def rollbacks(self) -> list[range]:
        """The steps that were given up after each divergence."""
        kept = self.checkpoints
        return [range(*steps) for steps in kept[-1].standing.rollbacks] if kept else []

    @property
    def status(self) -> str:
        """One of "running", "finished", "stopped" (by a signal), "failed" and "killed"."""
        return Lock(self.folder).status(lambda: Record.read(self.folder).status)

    @property
    def history(self) -> pa.Table:
        """Every logged value: `step`, `epoch`, `time`, `split`, `name` and `value`."""
        return history.read(self.folder)

    @property
    def usage(self) -> pa.Table:
        """The speed, the memory and where the time went, over all starts, with the columns of `history`."""
        return history.read(self.folder, history.USAGE)

    @property
    def metrics(self) -> dict[str, float]:
        """The last evaluation of "val"."""
        return {row.name: row.value for row in history.last_values(self.folder, ["val"]).get("val", [])}

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that the run keeps, oldest first."""
        found = []
        for folder in checkpoints.folders(self.folder):
            try:
                checkpoint = Checkpoint(folder)
                checkpoint.check_sizes()
                found.append(checkpoint)
            except Damaged as damage:
                self._warn(damage)
        return found

    @property
    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        return self._first_whole(reversed(self.checkpoints))

    @property
    def best(self) -> Checkpoint | None:
        """The whole checkpoint with the best value of `monitor`, if any has one."""
        by_step = {checkpoint.step: checkpoint for checkpoint in self.checkpoints}
        steps = ranked({step: checkpoint.metrics for step, checkpoint in by_step.items()}, self.fields["monitor"])
        return self._first_whole(by_step[step] for step in steps)

    def _first_whole(self, candidates: Iterable[Checkpoint]) -> Checkpoint | None:
        for checkpoint in candidates:
            try:
                if checkpoint not in self._verified:
                    checkpoint.verify()
                    self._verified.add(checkpoint)
                return checkpoint
            except Damaged as damage:
                self._warn(damage)
        return None

    def _warn(self, damage: Damaged) -> None:
        # A running run writes and deletes checkpoints while they are being read.
        if not isinstance(damage, Unfinished) and self.status != "running":
            warnings.warn(f"{damage} It is passed over.", stacklevel=4)
