"""One start on a run directory: checks it against the run's past, and records how it goes."""

import copy
import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np

from lockstep.datasets.errors import LockstepError, Refused, RunFailed
from lockstep.datasets.splits import Split
from lockstep.trainers import codec, continuation, directory, inbox, provenance
from lockstep.trainers.display import Display, format_metrics, format_path
from lockstep.trainers.keeper import Keeper
from lockstep.trainers.lock import Lock
from lockstep.trainers.loop import Rollback
from lockstep.trainers.options import Options
from lockstep.trainers.origin import Origin, OtherOrigin
from lockstep.trainers.record import Record
from lockstep.trainers.recorder import Recorder
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer, plan
from lockstep.trainers.training import Cutting, Rehearsal, Resume, Training


@contextmanager
def starting(
    trainer: Trainer,
    options: Options,
    splits: Mapping[str, Split],
    new: Record,
    folder: Folder | None,
    *,
    quiet: bool,
    contested: bool = True,
) -> Iterator[Start]:
    """Holds the lock of the directory. The Trainer must be prepared, and gets its `micro_batch`."""
    continuation.choose_micro_batch(trainer.batch_size, trainer.micro_batch, None, options.worker_range[1])
    origin = Origin(trainer, options)
    if not folder and not options.dir:
        origin.check()  # Before it leaves an empty folder behind.
    folder = directory.claim(folder or options.dir, new.trainer)
    lock = Lock(folder, contested)
    with lock.hold():
        inbox.close_all(folder)
        yield Start(trainer, options, splits, folder, lock, new, origin, quiet)


class Start:
    """One start on a directory whose lock is held."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        splits: Mapping[str, Split],
        folder: Folder,
        lock: Lock,
        new: Record,
        origin: Origin,
        quiet: bool,
    ) -> None:
        self._trainer, self.splits, self.folder, self._record = trainer, dict(splits), folder, new
        self._options, self._origin, self._lock = options, origin, lock
        self.outcome = ("stopped", "")
        """The status and the message that `recording` leaves in run.json, unless it ends with an error."""
        self._skip_to = 0
        train = splits["train"]
        order, self._total = plan(trainer, train)
        self._order, self.epochs = order, order.epochs_in(self._total)
        self.display = Display(self._total, quiet)
        say = self.display.say
        self.damage: list[str] = []
        """What is wrong with its checkpoints."""
        self.keeper = Keeper(folder, self.damage.append)
        for line in self.damage:
            say(line)
        # A run that never saved has no past to rewrite.
        self._old = Record.read(folder) if self.keeper.has_past else None
        if self._old:
            if not train.window_is_given:
                new.data["train"]["window"] = self._old.data["train"]["window"]
                train = self.splits["train"] = replace(train, window=new.data["train"]["window"])
            self._compare(self._old)
        new.origin = origin.continued(self._old) if self._old else origin.describe(new, order, self._total)
        self._searches = trainer.micro_batch == "auto" and not self._old
        trainer.micro_batch, remark = continuation.choose_micro_batch(
            trainer.batch_size,
            trainer.micro_batch,
            self._old.fields["micro_batch"] if self._old else None if self._searches else origin.micro_batch(),
            options.worker_range[1],
        )
        new.fields["micro_batch"] = trainer.micro_batch
        windows = f" in windows of {train.window:,}" if train.window else ""
        say(
            f"{new.trainer} in {format_path(str(folder))}: {train.rows:,} rows{windows}, {self._total:,} steps, "
            f"batch_size={trainer.batch_size}, micro_batch={'auto' if self._searches else trainer.micro_batch}"
        )
        if remark:
            say(remark)
        for name, split in splits.items():
            if split.skipped:
                say(f"Skipped {split.skipped:,} bad row{'s' * (split.skipped > 1)} of the {name!r} data.")

    def epochs_at(self, step: int) -> float:
        return self._order.samples_after(step) / self._order.epoch_rows

    def is_over(self, last_step: int | None = None) -> bool:
        """Whether an earlier start has left nothing to do. If so, it is recorded and said."""
        latest = self.keeper.latest
        if not latest or not (
            ending := latest.standing.ending(min(last_step or self._total, self._total), self._trainer.patience)
        ):
            return False
        self.keeper.clear_broken()
        self._conclude("finished", ending)
        self.summarise(f"Nothing to do: {ending.lower()} at step {latest.step}.")
        return True

    @contextmanager
    def recording(self, signals: Signals | None) -> Iterator[Recorder]:
        """Within this, the tasks of the run may be carried out."""
        if latest := self.keeper.latest:
            self.display.say(f"Resuming from step {latest.step}.")
        elif origin := self._record.origin:
            taken = "whole state" if origin["kind"] == "fork" else "weights"
            self.display.say(f"Starting from the {taken} of {format_path(origin['found'])}.")
        if not self._old:
            self._record.write(self.folder)
        set_by_data = {name: vars(self._trainer)[name] for name in self._record.inputs["attributes"]}
        # Text is left out, since it may be a path or a secret.
        self._attributes = copy.deepcopy(
            {n: v for n, v in set_by_data.items() if not isinstance(v, str) and codec.small_form(v)}
        )
        recorder = self._recorder = Recorder(self.folder, self._lock, self._record, self.keeper, self.display, signals)
        try:
            with closing(self.display), closing(recorder):
                yield recorder
        except BaseException as error:
            if recorder.started or not self._old:
                with suppress(LockstepError):
                    self._lock.check()
                    self._conclude(
                        "failed" if isinstance(error, Exception) else "stopped", f"{type(error).__name__}: {error}"
                    )
            raise
        if recorder.started or not self._old:
            self._conclude(*self.outcome)

    def task(self, rehearsal: Rehearsal | None = None) -> Training:
        """The training from the latest checkpoint on."""
        latest, skip_to = self._recorder.latest(), self._skip_to
        resume = latest and Resume(
            latest.standing, latest.read_all(), skip_to=skip_to if latest.step < skip_to else None
        )
        resume, initial = (resume, None) if resume else self._origin.load(self._order, self._total)
        if resume and self._options.shard:  # The workers of a node then share one copy, of which each reads a part.
            resume.files.update({name: np.frombuffer(data, np.uint8) for name, data in resume.files.items()})
        cutting = Cutting(self._record.fields["micro_batch"], self._searches and not latest)
        return Training(self._options, str(self.folder), cutting, resume, initial, self._attributes, rehearsal)

    def go_back(self, rollback: Rollback) -> None:
        """So that the next task starts from the last sound checkpoint, and skips the steps that diverged."""
        self._recorder.drain()
        self._recorder.check()
        if not (sound := self.keeper.sound):
            raise RunFailed(f"{rollback.cause} No checkpoint is left to go back to.")
        self.display.say(
            f"Diverged by step {rollback.step}. Going back to step {sound.step}, and skipping the steps between."
        )
        self.keeper.drop_after(sound.step)
        self._skip_to = rollback.step

    def summarise(self, headline: str) -> None:
        say, latest = self.display.say, self.keeper.latest
        assert latest
        say(headline)
        if skipped := latest.standing.skipped:
            say(f"Skipped {skipped} step{'s' * (skipped > 1)} with a non-finite loss or gradient.")
        for first, end in latest.standing.rollbacks:
            say(f"Gave up steps {first} to {end} after a divergence.")
        for name, checkpoint in (("best", self.keeper.best(self._trainer.monitor)), ("latest", latest)):
            if checkpoint:
                say(f"{name:<7}{format_path(checkpoint.path)}  {format_metrics(checkpoint.metrics)}".rstrip())
        say(f"tensorboard --logdir {shlex.quote(format_path(str(self.folder / 'tensorboard')))}")

    def _compare(self, old: Record) -> None:
        latest = self.keeper.latest
        not_shorter = latest is None or self._total >= latest.standing.total_steps
        defaults = provenance.defaults(self._trainer)
        evaluated = self.keeper.has_evaluation
        changes = continuation.rewrites(old, self._record, defaults, not_shorter=not_shorter, evaluated=evaluated)
        of_origin = self._origin.changes(old)
        if changes := changes + of_origin:
            raise (OtherOrigin if of_origin else Refused)(
                f"{self.folder} holds a run whose past these changes would rewrite:\n  "
                + "\n  ".join(changes)
                + "\nUndo them to continue it, or use another dir, with fork= to go on from a checkpoint."
            )
        if changed := continuation.changed_code(old, self._record):
            self.display.say(f"The source code has changed since the last start: {', '.join(changed)}")

    def _conclude(self, status: str, message: str) -> None:
        self._record.status, self._record.message = status, message
        self._record.write(self.folder)
