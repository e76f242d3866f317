"""`ls.fit`: from a Trainer and options to a finished run."""

import copy
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import LockstepError, Refused, RunFailed
from lockstep.datasets.splits import Split, make_readable, serving
from lockstep.trainers import codec, continuation, directory, provenance
from lockstep.trainers.display import Display, format_metrics, format_path, format_time
from lockstep.trainers.fields import without_credentials
from lockstep.trainers.keeper import Keeper
from lockstep.trainers.lock import Lock
from lockstep.trainers.loop import Rehearsal, Resume, Rollback, Training
from lockstep.trainers.options import Options
from lockstep.trainers.origin import Origin
from lockstep.trainers.preparation import check_monitor, prepare
from lockstep.trainers.record import Record
from lockstep.trainers.recorder import Recorder
from lockstep.trainers.run import Run
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer, plan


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
    continuation.choose_micro_batch(trainer.batch_size, trainer.micro_batch, None, options.worker_range[1])
    new = provenance.describe(trainer, options, splits, built)
    origin = Origin(trainer, options)
    if not folder and not options.dir:
        origin.check()  # Before it leaves an empty folder behind.
    folder = directory.claim(folder or options.dir, new.trainer)
    lock = Lock(folder)
    with lock.hold():
        signals = Signals()
        begun = _Start(trainer, options, splits, folder, new, origin, quiet=not how_to_resume)
        finished = begun.run(launcher, lock, signals, rehearsal)
    if not finished:
        if how_to_resume:
            print(
                f"To resume, {how_to_resume(without_credentials(options.dir or format_path(str(folder))))}", flush=True
            )
        signals.leave()
    return Run(folder)


class _Start:
    """One start on a directory whose lock is held."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        splits: Mapping[str, Split],
        folder: Folder,
        new: Record,
        origin: Origin,
        quiet: bool,
    ) -> None:
        self._trainer, self._splits, self._folder, self._record = trainer, dict(splits), folder, new
        self._options, self._origin = options, origin
        train = splits["train"]
        order, self._total = plan(trainer, train)
        self._order = order
        self._display = Display(self._total, quiet)
        say = self._display.say
        self._keeper = Keeper(folder, say)
        # A run that never saved has no past to rewrite.
        self._old = Record.read(folder) if self._keeper.has_past else None
        if self._old:
            if not train.window_is_given:
                new.data["train"]["window"] = self._old.data["train"]["window"]
                train = self._splits["train"] = replace(train, window=new.data["train"]["window"])
            self._compare(self._old)
        new.origin = origin.continued(self._old) if self._old else origin.describe(new, order, self._total)
        trainer.micro_batch, remark = continuation.choose_micro_batch(
            trainer.batch_size,
            trainer.micro_batch,
            self._old.fields["micro_batch"] if self._old else origin.micro_batch(),
            options.worker_range[1],
        )
        new.fields["micro_batch"] = trainer.micro_batch
        windows = f" in windows of {train.window:,}" if train.window else ""
        say(
            f"{new.trainer} in {format_path(str(folder))}: {train.rows:,} rows{windows}, {self._total:,} steps, "
            f"batch_size={trainer.batch_size}, micro_batch={trainer.micro_batch}"
        )
        if remark:
            say(remark)
        for name, split in splits.items():
            if split.skipped:
                say(f"Skipped {split.skipped:,} bad row{'s' * (split.skipped > 1)} of the {name!r} data.")

    def run(self, launcher: Launcher, lock: Lock, signals: Signals, rehearsal: Rehearsal | None) -> bool:
        """Says whether the run came to its end, and was not stopped."""
        began, latest = time.monotonic(), self._keeper.latest
        if latest and (ending := latest.standing.ending(self._total, self._trainer.patience)):
            self._keeper.clear_broken()
            self._conclude("finished", ending)
            self._summarise(f"Nothing to do: {ending.lower()} at step {latest.step}.")
            return True
        splits = make_readable(self._splits)
        if latest:
            self._display.say(f"Resuming from step {latest.step}.")
        elif origin := self._record.origin:
            taken = "whole state" if origin["kind"] == "fork" else "weights"
            self._display.say(f"Starting from the {taken} of {format_path(origin['found'])}.")
        if not self._old:
            self._record.write(self._folder)

        recorder = Recorder(self._folder, lock, self._record, self._keeper, self._display, signals)
        with signals.catching():
            try:
                with closing(self._display), closing(recorder), serving(splits, self._order.epochs_in(self._total)):
                    ending = self._train(launcher, splits, recorder, rehearsal)
            except BaseException as error:
                if recorder.started or not self._old:
                    with suppress(LockstepError):
                        lock.check()
                        self._conclude("failed" if isinstance(error, Exception) else "stopped", repr(error))
                raise
            if recorder.started or not self._old:
                self._conclude("finished" if ending else "stopped", ending or "")

        latest = self._keeper.latest
        if not ending or not latest:
            self._display.say(f"Stopped, and saved at step {latest.step}." if latest else "Stopped before any step.")
            return False
        self._summarise(f"{ending} at step {latest.step}, after {format_time(time.monotonic() - began)}.")
        return True

    def _train(
        self, launcher: Launcher, splits: Mapping[str, Split], recorder: Recorder, rehearsal: Rehearsal | None
    ) -> str | None:
        skip_to = 0
        set_by_data = {name: vars(self._trainer)[name] for name in self._record.inputs["attributes"]}
        # Text is left out, since it may be a path or a secret.
        attributes = copy.deepcopy(
            {n: v for n, v in set_by_data.items() if not isinstance(v, str) and codec.small_form(v)}
        )

        def task() -> Training:
            latest = recorder.latest()
            resume = latest and Resume(
                latest.standing, latest.read_all(), skip_to=skip_to if latest.step < skip_to else None
            )
            resume, initial = (resume, None) if resume else self._origin.load(self._order, self._total)
            return Training(self._options, str(self._folder), resume, initial, attributes, rehearsal)

        while True:
            ending: str | Rollback | None = launcher.run(
                "Training", self._trainer, splits, task, recorder, self._folder / "logs"
            )
            if not isinstance(ending, Rollback):
                return ending
            recorder.drain()
            recorder.check()
            if not (sound := self._keeper.sound):
                raise RunFailed(f"{ending.cause} No checkpoint is left to go back to.")
            self._display.say(
                f"Diverged by step {ending.step}. Going back to step {sound.step}, and skipping the steps between."
            )
            self._keeper.drop_after(sound.step)
            skip_to = ending.step

    def _compare(self, old: Record) -> None:
        latest = self._keeper.latest
        not_shorter = latest is None or self._total >= latest.standing.total_steps
        defaults = provenance.defaults(self._trainer)
        evaluated = self._keeper.has_evaluation
        changes = continuation.rewrites(old, self._record, defaults, not_shorter=not_shorter, evaluated=evaluated)
        if changes := changes + self._origin.changes(old):
            raise Refused(
                f"{self._folder} holds a run whose past these changes would rewrite:\n  "
                + "\n  ".join(changes)
                + "\nUndo them to continue it, or use another dir, with fork= to go on from a checkpoint."
            )
        if changed := continuation.changed_code(old, self._record):
            self._display.say(f"The source code has changed since the last start: {', '.join(changed)}")

    def _conclude(self, status: str, message: str) -> None:
        self._record.status, self._record.message = status, message
        self._record.write(self._folder)

    def _summarise(self, headline: str) -> None:
        say, latest = self._display.say, self._keeper.latest
        assert latest
        say(headline)
        if skipped := latest.standing.skipped:
            say(f"Skipped {skipped} step{'s' * (skipped > 1)} with a non-finite loss or gradient.")
        for first, end in latest.standing.rollbacks:
            say(f"Gave up steps {first} to {end} after a divergence.")
        for name, checkpoint in (("best", self._keeper.best(self._trainer.monitor)), ("latest", latest)):
            if checkpoint:
                say(f"{name:<7}{format_path(checkpoint.path)}  {format_metrics(checkpoint.metrics)}".rstrip())
        say(f"tensorboard --logdir {shlex.quote(format_path(str(self._folder / 'tensorboard')))}")
