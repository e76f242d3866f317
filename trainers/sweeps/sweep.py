"""A sweep directory, opened for reading."""

import json
import os
import re
import shlex
from itertools import islice
from typing import Any

import pyarrow as pa

from lockstep.trainers import record as run_json
from lockstep.trainers.display import format_path
from lockstep.trainers.lock import Lock
from lockstep.trainers.run import Run
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.ledger import SweepRecord, Trial, ranked, read_trials


class Sweep:
    """A sweep, finished or still running. Needs no Ray and no user code, and each attribute reads afresh."""

    def __init__(self, dir: str | os.PathLike[str] | Folder) -> None:
        self.folder = dir if isinstance(dir, Folder) else Folder.at(dir)
        SweepRecord.read(self.folder)

    def __repr__(self) -> str:
        return f"Sweep({self.dir!r}, status={self.status!r})"

    @property
    def dir(self) -> str:
        """The sweep's directory, as a path or URI."""
        return str(self.folder)

    @property
    def status(self) -> str:
        """One of "running", "finished", "stopped" (by a signal or the time limit), "failed" and "killed"."""
        return Lock(self.folder).status(lambda: SweepRecord.read(self.folder).status)

    @property
    def runs(self) -> list[Run]:
        """The run of each trial that has one, in order of number."""
        return [Run(self.folder / trial.name) for trial in read_trials(self.folder) if self._has_run(trial)]

    @property
    def best(self) -> Run | None:
        """The run with the best value of `monitor`; with `repeat`, the best of the setting with the best mean."""
        return Run(self.folder / lineage[-1].name) if (lineage := self.lineage()) else None

    @property
    def table(self) -> pa.Table:
        """A row for each trial, best first. docs/sweeps.md lists the columns."""
        record, is_live = SweepRecord.read(self.folder), self.status == "running"
        placed = ranked(read_trials(self.folder), record.monitor)
        trials = [one.trial for one in placed]
        names = [*dict.fromkeys([*record.space, *(name for trial in trials for name in trial.values)])]
        metrics = [*dict.fromkeys([record.monitor.key, *(name for trial in trials for name in trial.metrics)])]
        columns: dict[str, pa.Array] = {}

        def add(name: str, values: list[Any], kind: pa.DataType | None = None) -> None:
            while name in columns:
                name += "_"
            try:
                columns[name] = pa.array(values, kind)
            except pa.ArrowException, OverflowError:  # A field's values may be of several types.
                columns[name] = pa.array(map(json.dumps, values), pa.string())

        add("trial", [trial.number for trial in trials], pa.int64())
        add("status", ["waiting" if t.status == "running" and not is_live else t.status for t in trials], pa.string())
        for name in names:
            add(name, [trial.values.get(name) for trial in trials])
        if record.method["repeat"]:
            add("setting", [trial.setting for trial in trials], pa.int64())
            add("mean", [one.mean for one in placed], pa.float64())
        for name in metrics:
            add(name, [trial.metrics.get(name) for trial in trials], pa.float64())
        add("step", [trial.step or 0 for trial in trials], pa.int64())
        add("epoch", [trial.epoch for trial in trials], pa.float64())
        if record.method["stopping"] == "pbt":
            add("parent", [trial.parent and trial.parent["trial"] for trial in trials], pa.int64())
            add("parent_step", [trial.parent and trial.parent["step"] for trial in trials], pa.int64())
        add("cause", [trial.cause or None for trial in trials], pa.string())
        add("dir", [str(self.folder / trial.name) for trial in trials], pa.string())
        return pa.table(columns)

    @property
    def command(self) -> str | None:
        """What trains the winner again: a command line or, for a sweep that was started from Python, a call."""
        record, lineage = SweepRecord.read(self.folder), self.lineage()
        if not lineage:
            return None
        words, given, where = record.retrain["words"], record.retrain["fields"], format_path(self.dir)
        values, objects = lineage[0].values, record.retrain["objects"]
        if len(lineage) > 1 and words:
            return shlex.join([*words["program"], "replay", *words["arguments"], f"sweep={where}"])
        if len(lineage) > 1:
            fields = given | {name: value for name, value in values.items() if name in objects}
            return f"ls.replay({record.trainer}({_keywords(fields, objects)}), {where!r})"
        if words:
            typed = [f"{name}={_typed(v)}" for name, v in values.items()]
            return shlex.join([*words["program"], *["train"] * words["names_train"], *words["arguments"], *typed])
        winner = run_json.Record.read(self.folder / lineage[0].name)
        run = winner.fields
        fields = given | {name: values.get(name, run[name]) for name in (name.partition(".")[0] for name in values)}
        options = f", workers={record.workers}" * (record.workers > 1)
        options += ", shard=True" * bool(winner.options.get("shard"))
        options += f", fork={record.method['fork']!r}" * bool(record.method["fork"])
        return f"ls.fit({record.trainer}({_keywords(fields, objects)}){options})"

    def lineage(self) -> list[Trial]:
        """The winner, after the trials that population-based training made it from."""
        trials = read_trials(self.folder)
        placed = ranked(trials, SweepRecord.read(self.folder).monitor)
        line = list(islice((trial for trial, mean in placed if mean is not None and self._has_run(trial)), 1))
        while line and line[0].parent:
            line.insert(0, trials[line[0].parent["trial"]])
        return line

    def _has_run(self, trial: Trial) -> bool:
        return (self.folder / trial.name / run_json.NAME).is_file


def _keywords(fields: dict[str, Any], objects: list[str]) -> str:
    """A class or a function is recorded by its name."""
    return ", ".join(
        f"{name}={str(value).removeprefix('__main__.') if name in objects else repr(value)}"
        for name, value in fields.items()
    )


def _typed(value: Any) -> str:
    """Text is quoted where it could be read as anything else."""
    is_plain = isinstance(value, str) and re.fullmatch(
        r"(?!(?i:none|null|true|false|nan|inf.*)$)[A-Za-z/][\w./-]*", value
    )
    return value if is_plain else json.dumps(value)
