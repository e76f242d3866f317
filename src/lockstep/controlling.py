"""`lockstep show` and `lockstep stop`. They need a directory alone: no Ray, no torch, none of the user's code."""

import time
from contextlib import suppress

from lockstep.datasets.errors import Refused
from lockstep.trainers import checkpoints, control, history, record
from lockstep.trainers.display import format_metrics, format_path, format_speed, format_time
from lockstep.trainers.ranking import ranked
from lockstep.trainers.record import Record
from lockstep.trainers.run import Run
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps import ledger
from lockstep.trainers.sweeps.leaderboard import Leaderboard
from lockstep.trainers.sweeps.sweep import Sweep

_STALE_SECONDS = 30.0


def show(dir: str) -> None:
    """For a folder of runs and sweeps, a line each."""
    found = runs_in(folder := Folder.at(dir))
    if found[0].folder != folder:
        lines = [f"{one.folder.name:<32} {one.status:<9} {_brief(one)}" for one in found]
    else:
        lines = _run(found[0]) if isinstance(found[0], Run) else _sweep(found[0])
    for line in "\n".join(lines).split("\n"):
        print(printable(line.rstrip()))


def stop(dir: str) -> None:
    """Waits until it has ended. In a folder of stages or runs, it stops the one that is running."""
    folder = Folder.at(dir)
    if (folder.parent / ledger.NAME).is_file and Sweep(folder.parent).status == "running":
        raise Refused(f"{folder} is a trial of a running sweep. Stop that: lockstep stop {folder.parent}")
    running = [one for one in runs_in(folder) if one.status == "running"]
    if len(running) > 1:
        raise Refused(f"{len(running)} are running in {folder}. Name one: {', '.join(r.folder.name for r in running)}.")
    for one in running:
        print(f"Asking {format_path(one.dir)} to save and end.", flush=True)
        control.request_stop(one.folder)
        saved = one.checkpoints[-1:] if isinstance(one, Run) else []
        print(one.status.capitalize() + "".join(f", and saved at step {c.step}" for c in saved) + ".")
    if not running:
        print(f"Nothing is running in {format_path(str(folder))}.")


def runs_in(folder: Folder) -> list[Run | Sweep]:
    """The run or the sweep that the folder is, or else those that it holds."""

    def opened(one: Folder) -> list[Run | Sweep]:
        if (one / checkpoints.MANIFEST).is_file:
            return []
        return [kind(one) for name, kind in ((record.NAME, Run), (ledger.NAME, Sweep)) if (one / name).is_file]

    found = [] if folder.is_file else opened(folder)
    for name in () if found or folder.is_file else folder.entries():
        with suppress(Refused):  # Another program's.
            found += opened(folder / name)
    if not found:
        raise Refused(f"{folder} is neither a run nor a sweep, and holds none.")
    return found


def printable(text: str) -> str:
    """With control characters spelled out, but for the ends of lines."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _brief(one: Run | Sweep) -> str:
    if isinstance(one, Sweep):
        return _board(one).counts()
    return "".join(f"step {c.step}  {format_metrics(c.metrics)}" for c in one.checkpoints[-1:])


def _run(run: Run) -> list[str]:
    status, stored, kept = run.status, Record.read(run.folder), run.checkpoints
    pulse, last = control.Pulse.read(run.folder), history.last_values(run.folder, {"train", *stored.data})
    is_live = status == "running"
    remark = (pulse.note if pulse else "") if is_live else stored.message if status == "failed" else ""
    step = pulse.step if is_live and pulse and pulse.step is not None else kept[-1].step if kept else 0
    total = pulse.steps if pulse else kept[-1].standing.total_steps if kept else None
    lines = [
        f"{stored.trainer} in {format_path(run.dir)}",
        f"state       {status}{f': {remark}' * bool(remark)}",
        f"step        {step}{f' of {total}' * bool(total)}",
    ]
    if pulse and pulse.samples_per_second:
        age = time.time() - pulse.time
        left = f", {format_time(pulse.seconds_left or 0)} left" * is_live
        stale = f" (as of {format_time(age)} ago)" * (is_live and age > _STALE_SECONDS)
        lines.append(f"speed       {format_speed(pulse.samples_per_second)}{left}{stale}")
    for split in filter(last.get, dict.fromkeys(["train", *stored.data, *last])):
        values = {row.name: row.value for row in last[split]}
        lines.append(f"{split:<11} {format_metrics(values)}  (step {last[split][0].step})")
    best = ranked({checkpoint.step: checkpoint.metrics for checkpoint in kept}, stored.fields["monitor"])[:1]
    for checkpoint in kept:
        roles = " ".join(["best"] * (checkpoint.step in best) + ["latest"] * (checkpoint is kept[-1]))
        lines.append(f"{roles or 'kept':<11} {format_path(checkpoint.path)}  {format_metrics(checkpoint.metrics)}")
    return lines


def _sweep(sweep: Sweep) -> list[str]:
    stored, board = ledger.SweepRecord.read(sweep.folder), _board(sweep)
    return [
        f"{stored.trainer} in {format_path(sweep.dir)}",
        f"state       {sweep.status}, after {format_time(stored.seconds)}",
        f"trials      {board.counts()}",
        "",
        *board.ranking(),
    ]


def _board(sweep: Sweep) -> Leaderboard:
    return Leaderboard(ledger.SweepRecord.read(sweep.folder), trials_of(sweep))


def trials_of(sweep: Sweep) -> list[ledger.Trial]:
    """Unless the sweep is running, none of them is."""
    trials = ledger.read_trials(sweep.folder)
    if sweep.status != "running":
        for trial in trials:
            trial.status = "waiting" if trial.status == "running" else trial.status
    return trials
