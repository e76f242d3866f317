"""A sweep's directory: sweep.json, and a small file for each trial. docs/run-directory.md describes them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from lockstep.datasets.errors import Refused
from lockstep.datasets.threads import in_threads
from lockstep.trainers.formats import Format
from lockstep.trainers.ranking import Monitor, metric_key
from lockstep.trainers.storage import Folder

NAME = "sweep.json"
_FORMAT = Format("sweep", NAME, 1)
ENDED = ("finished", "stopped", "failed")


@dataclass
class SweepRecord:
    """The contents of sweep.json."""

    trainer: str
    fields: dict[str, Any]
    """Those that are not swept."""
    space: dict[str, str]
    method: dict[str, Any]
    data: dict[str, dict[str, Any]]
    workers: int
    """Of a trial at the first start, which decides its micro-batch."""
    retrain: dict[str, Any]
    seconds: float = 0.0
    status: str = "running"

    @classmethod
    def read(cls, sweep: Folder) -> SweepRecord:
        return _FORMAT.parse(_FORMAT.read(sweep), str(sweep), lambda stored, _: cls(**stored))

    def write(self, sweep: Folder) -> None:
        sweep.write(NAME, _FORMAT.text(vars(self)))

    @property
    def monitor(self) -> Monitor:
        return Monitor.parse(self.fields["monitor"])

    def micro_batch(self, batch_size: int) -> int:
        """Of a trial that sets none."""
        return math.ceil(batch_size / self.workers)


@dataclass
class Trial:
    """What the sweep knows of one run."""

    number: int
    setting: int
    """Repeats share one."""
    values: dict[str, Any]
    """Of the swept and the repeated fields, as run.json would hold them."""
    status: str = "waiting"
    step: int | None = None
    """Of its latest checkpoint."""
    epoch: float = 0.0
    curve: list[float | None] = field(default_factory=list)
    """The monitored value at each evaluation, or None where it was not finite."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """Of its best evaluation."""
    cause: str = ""
    traceback: str = ""
    bytes: int = 0
    """Of its checkpoints, once it has ended."""
    parent: dict[str, int] | None = None
    """The "trial" and the "step" that it is a fork of, the "evaluations" before that, and the trial it "replaces"."""

    @property
    def name(self) -> str:
        """Of its run directory."""
        return f"trial-{self.number:04d}"

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    def score(self, monitor: Monitor) -> float:
        """Lower is better. It is infinite for a trial that failed or has no value."""
        value = self.metrics.get(monitor.key)
        return math.inf if value is None or self.status == "failed" else monitor.sign * value

    def write(self, sweep: Folder) -> None:
        (sweep / "trials").write(f"{self.number:04d}.json", json.dumps(vars(self)).encode())


def read_trials(sweep: Folder) -> list[Trial]:
    """In order of number."""
    folder = sweep / "trials"

    def read(number: int) -> Trial:
        try:
            return Trial(**json.loads(folder.read(f"{number:04d}.json")))
        except FileNotFoundError, ValueError, TypeError:
            raise Refused(
                f"{folder}/{number:04d}.json is missing or damaged. Put it back, or use another dir."
            ) from None

    numbers = [int(name[:-5]) for name in folder.entries() if re.fullmatch(r"\d{4,}\.json", name)]
    wanted = range(max(numbers, default=-1) + 1)
    return list(map(read, wanted) if folder.local else in_threads(read, wanted, 16))


class Placed(NamedTuple):
    trial: Trial
    mean: float | None
    """Of the best values of its setting's trials, if all have one and none failed."""


def merit(setting: Sequence[Trial], monitor: Monitor) -> tuple[float, float, int]:
    """Lower is better: the mean over a setting's trials. As with checkpoints, a tie goes to the lower loss."""
    mean = fmean(trial.score(monitor) for trial in setting)
    losses = [trial.metrics.get(metric_key(monitor.split, "loss")) for trial in setting]
    return mean, fmean(math.inf if loss is None or mean == math.inf else loss for loss in losses), setting[0].setting


def ranked(trials: Iterable[Trial], monitor: Monitor) -> list[Placed]:
    """Best first: by the merit of the setting, and within it by the trial's own value."""
    settings = defaultdict(list)
    for trial in trials:
        settings[trial.setting].append(trial)
    return [
        Placed(trial, monitor.sign * mean if mean < math.inf else None)
        for mean, _, setting in sorted(merit(own, monitor) for own in settings.values())
        for trial in sorted(settings[setting], key=lambda trial: trial.score(monitor))
    ]


def changes(old: SweepRecord, new: SweepRecord, defaults: Mapping[str, Any]) -> list[str]:
    """Those that would make new trials unlike the old, one to a line."""

    def entries(record: SweepRecord) -> dict[str, Any]:
        fields = {name: defaults[name] for name in new.fields if name in defaults} | record.fields
        data = {
            f"{name!r} data": f"{d['rows']} rows with fingerprint {d['fingerprint']}" for name, d in record.data.items()
        }
        return (
            fields
            | record.space
            | {f"the sweep's {n}": v for n, v in record.method.items()}
            | data
            | {"description": ""}
        )

    before, after = entries(old), entries(new)
    return [f"{n}: {before.get(n)!r} -> {after.get(n)!r}" for n in before | after if before.get(n) != after.get(n)]


def forget(sweep: Folder, trials: Sequence[Trial]) -> None:
    """Delete the trials of a sweep in which none has a checkpoint."""
    for trial in reversed(trials):
        (sweep / trial.name).delete_all()
        (sweep / "trials").delete(f"{trial.number:04d}.json")
