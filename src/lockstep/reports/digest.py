"""All that a report says of one run, read once and kept small."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.datasets.threads import in_threads
from lockstep.reports.curves import Curve, curves_of
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.control import Pulse
from lockstep.trainers.ranking import ranked
from lockstep.trainers.record import Record
from lockstep.trainers.run import Run

KINDS_OF_WORK = ("data", "compute", "communication", "evaluation", "saving")


class Restart(NamedTuple):
    """A start other than the first."""

    step: int
    time: float
    workers: int


@dataclass(frozen=True)
class Digest:
    """A run as it stood when it was read."""

    name: str
    record: Record
    status: str
    step: int
    total_steps: int | None
    best: Checkpoint | None
    latest: Checkpoint | None
    curves: dict[tuple[str, str], Curve]
    """Of the history, by split and name."""
    usage: dict[str, Curve]
    seconds: dict[str, float]
    """For each kind of work. Empty if none was recorded."""
    untimed_steps: int
    """Those before the usage begins, as when an older Lockstep took them."""
    restarts: list[Restart] | None
    """None if starts were not recorded."""
    skipped: int
    skips: Curve | None
    """How many were skipped, at each log that has any."""
    rollbacks: list[range]


def digests(runs: Mapping[str, Run]) -> list[Digest]:
    """Of runs by name. Those in an object store are read side by side."""
    if all(run.folder.local for run in runs.values()):
        return [_digest(run, name) for name, run in runs.items()]
    return list(in_threads(lambda name: _digest(runs[name], name), runs, 16))


def _digest(run: Run, name: str) -> Digest:
    """Unlike `run.best`, it reads no weights."""
    record, kept, status = Record.read(run.folder), run.checkpoints, run.status
    by_step, standing = {checkpoint.step: checkpoint for checkpoint in kept}, kept[-1].standing if kept else None
    best = ranked({step: checkpoint.metrics for step, checkpoint in by_step.items()}, record.fields["monitor"])
    curves, pulse = curves_of(run.history), Pulse.read(run.folder)
    steps = [*by_step, *(int(curve.step[-1]) for curve in curves.values())]
    steps += [pulse.step] if status == "running" and pulse and pulse.step else []
    skips = curves.pop(("train", "skipped"), None)
    curves.pop(("train", "rolled_back"), None)
    rollbacks = [range(*ends) for ends in standing.rollbacks] if standing else []

    usage = {name: curve for (_, name), curve in curves_of(run.usage).items()}
    starts = usage.pop("workers", None)
    is_fork = bool(record.origin and record.origin["kind"] == "fork")
    untimed = 0 if starts is None or is_fork else int(starts.step[0])
    spent = {kind: usage.pop(f"{kind}_seconds", None) for kind in KINDS_OF_WORK}
    return Digest(
        name=name,
        record=record,
        status=status,
        step=max(steps, default=0),
        total_steps=pulse.steps if pulse else standing.total_steps if standing else None,
        best=by_step[best[0]] if best else None,
        latest=kept[-1] if kept else None,
        curves={key: curve.thinned() for key, curve in curves.items()},
        usage={name: curve.without_repeats().thinned() for name, curve in usage.items()},
        seconds={kind: float(curve.value.sum()) for kind, curve in spent.items() if curve},
        untimed_steps=untimed,
        restarts=_restarts(starts, bool(untimed), rollbacks) if starts else None,
        skipped=max(int(skips.value.sum()) if skips else 0, standing.skipped if standing else 0),
        skips=skips,
        rollbacks=rollbacks,
    )


def _restarts(starts: Curve, began_earlier: bool, rollbacks: list[range]) -> list[Restart]:
    """A rollback begins with a start too, which is not counted twice."""
    ends, found = [steps.stop for steps in rollbacks], []
    every = zip(starts.step.tolist(), starts.time.tolist(), starts.value.tolist(), strict=True)
    for step, time, workers in list(every)[0 if began_earlier else 1 :]:
        if step in ends:
            ends.remove(step)
        else:
            found.append(Restart(step, time, int(workers)))
    return found
