"""`ls.fit`: from a Trainer and options to a finished run."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.datasets.splits import make_readable, serving
from lockstep.trainers import control, provenance
from lockstep.trainers.display import format_path, format_time
from lockstep.trainers.fields import without_credentials
from lockstep.trainers.loop import Rollback
from lockstep.trainers.options import Options
from lockstep.trainers.preparation import check_monitor, prepare
from lockstep.trainers.run import Run
from lockstep.trainers.signals import Signals
from lockstep.trainers.start import starting
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.training import Rehearsal


def fit(trainer: Trainer, **options: Any) -> Run:
    """Train, or continue the run in `dir`. docs/running.md lists the options.

    On Ctrl-C it saves and raises KeyboardInterrupt; on SIGTERM it saves and raises SystemExit.
    """
    with Launcher(checked := Options(**options)) as launcher:
        return start(trainer, checked, launcher, lambda dir: f"call ls.fit again with dir={dir!r}")


def start(
    given: Trainer,
    options: Options,
    launcher: Launcher,
    how_to_resume: Callable[[str], str] | None,
    folder: Folder | None = None,
    rehearsal: Rehearsal | None = None,
) -> Run:
    """`fit`, with the caller's own wording for how to resume. With none, the run is a throwaway and says nothing."""
    with launcher.preparing(type(given)):
        trainer, splits, built = prepare(given, needs=("build_model", "step"))
    check_monitor(trainer, list(splits))
    new, signals = provenance.describe(trainer, options, splits, built), Signals()
    with starting(trainer, options, splits, new, folder, quiet=not how_to_resume) as begun:
        began, folder = time.monotonic(), begun.folder
        if begun.is_over(rehearsal.last_step if rehearsal else None):
            return Run(folder)
        splits, task = make_readable(begun.splits), partial(begun.task, rehearsal)
        with control.obeying(folder, signals), begun.recording(signals) as recorder, serving(splits, begun.epochs):
            while isinstance(
                ending := launcher.run("Training", trainer, splits, task, recorder, folder / "logs"), Rollback
            ):
                begun.go_back(ending)
            if ending:
                begun.outcome = ("finished", ending)
        latest = begun.keeper.latest
        if ending and latest:
            begun.summarise(f"{ending} at step {latest.step}, after {format_time(time.monotonic() - began)}.")
            return Run(folder)
        begun.display.say(f"Stopped, and saved at step {latest.step}." if latest else "Stopped before any step.")
    if how_to_resume:
        print(f"To resume, {how_to_resume(without_credentials(options.dir or format_path(str(folder))))}", flush=True)
    signals.leave()
