"""A lane takes one assignment after another, and writes the directories of its trials as `ls.fit` would."""

import copy
import math
import pickle
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any

from lockstep.cluster.sweeps.messages import Assignment, Free, Question, Released, Said, Standing
from lockstep.cluster.sweeps.space import Space
from lockstep.cluster.sweeps.stock import Stock, same
from lockstep.datasets.errors import NoRoom, RunFailed
from lockstep.datasets.splits import serving
from lockstep.trainers import board, checkpoints, history, provenance
from lockstep.trainers.display import Display
from lockstep.trainers.events import Asked, Event, Left, Logged, Snapshot, Turn
from lockstep.trainers.loop import Rollback
from lockstep.trainers.options import Options
from lockstep.trainers.pointers import Pointer
from lockstep.trainers.ranking import Monitor, metric_key
from lockstep.trainers.recorder import Recorder
from lockstep.trainers.start import starting
from lockstep.trainers.storage import CannotWrite, Folder
from lockstep.trainers.sweeps.isolation import with_changes
from lockstep.trainers.sweeps.ledger import SweepRecord, Trial
from lockstep.trainers.sweeps.pack import Unpackable
from lockstep.trainers.sweeps.trials import Failure, Member, Trials
from lockstep.trainers.writer import Writer

Carrier = Callable[[Stock, Callable[[], Trials], Writer], Unpackable | None]
"""Runs the task on the lane's workers. It is made anew for each try."""

SAVE_AND_STOP, ABORT = 1, 2


@dataclass(frozen=True)
class Plan:
    """What all lanes of a sweep work from."""

    folder: Folder
    record: SweepRecord
    space: Space
    options: Options
    stocks: Mapping[int, Stock]
    order: Any
    """One shared byte: 0, `SAVE_AND_STOP` or `ABORT`."""


class Aborted(BaseException):
    """The sweep ends without saving."""


class Lane(Writer):
    """As a `Writer`, it hands each event to the recorder of the trial whose turn it is."""

    restart_point = Recorder.restart_point

    def __init__(self, plan: Plan, connection: Connection, carry: Carrier, pulse: Any) -> None:
        """`pulse` is a shared number that moves while the trials do."""
        self._plan, self._connection, self._carry, self._pulse = plan, connection, carry, pulse
        self._sending = Lock()
        self._open: dict[int, _OpenTrial] = {}
        self._saver: Recorder | None = None
        self._turn = -1
        self.display, self.signals = _Relay(self.say), None

    def serve(self) -> None:
        """Until the dispatcher hangs up."""
        try:
            while True:
                self._tell(self._work(self._hear()))
        except Aborted:
            for trial in self._open.values():
                trial.close()

    def say(self, line: str) -> None:
        self._tell(Said(f"trial {self._turn}: {line}"))

    def send(self, event: Event) -> None:
        if isinstance(event, Turn):
            self._turn = event.trial
        elif isinstance(event, Asked):
            self.drain()  # What the sweep hears of a trial must outlast a crash.
            self.check()
            self._tell(Question({number: self._open[number].standing() for number in event.trials}, event.seconds))
            self._answer: list[int] = self._hear()
        elif isinstance(event, Left):
            self._release(self._turn, event.result)
        else:
            trial = self._open[self._turn]
            trial.send(event)
            if isinstance(event, Snapshot):
                self._saver = trial.recorder

    def answer(self) -> list[int]:
        return self._answer

    def stop_requested(self) -> bool:
        self._pulse.value += 1
        return bool(self._plan.order[0])

    def wait_until_saved(self) -> None:
        if self._saver:
            self._saver.wait_until_saved()

    @property
    def is_saving(self) -> bool:
        return bool(self._saver and self._saver.is_saving)

    def when_saved(self, callback: Callable[[], None]) -> None:
        assert self._saver
        self._saver.when_saved(callback)

    def drain(self) -> None:
        for trial in self._open.values():
            trial.recorder.drain()

    def check(self) -> None:
        if self._plan.order[0] == ABORT:
            raise Aborted
        for trial in self._open.values():
            trial.recorder.check()

    def _work(self, assignment: Assignment) -> Free:
        stock, failure = self._plan.stocks[assignment.stock], None
        trouble: Exception | None = None
        try:
            for trial in assignment.trials:
                self._take(trial, stock)
            with serving(stock.splits, max((trial.start.epochs for trial in self._open.values()), default=0)):
                while self._open and not trouble and not self.stop_requested():  # Again after a rollback.
                    trouble = self._carry(stock, self._task, self)
        except (CannotWrite, NoRoom) as error:
            trouble = error
        except (Exception, SystemExit) as error:
            failure = Failure.of(error)
            if len(self._open) > 1:
                trouble, failure = Unpackable(failure.cause), None
        for number in list(self._open):
            try:
                self._release(number, failure)
            except CannotWrite as error:
                trouble = error
        return Free(trouble, is_spoilt=bool(failure and not failure.is_divergence))

    def _take(self, trial: Trial, stock: Stock) -> None:
        self._turn = trial.number
        try:
            opened = self._open[trial.number] = _OpenTrial(trial, stock, self._plan)
        except CannotWrite:
            raise
        except Exception as error:
            self._tell(Released(trial.number, {}, failure=Failure.of(error)))
            return
        for line in opened.start.damage:
            self.say(line)
        if opened.is_over:
            self._release(trial.number, "Finished")

    def _task(self) -> Trials:
        members = [Member(number, trial.changes, trial.task()) for number, trial in self._open.items()]
        changes = [member.changes for member in members]
        names = {name for own in changes for name in own}
        differing = {n for n in names if not all(same(own.get(n, self), changes[0].get(n, self)) for own in changes)}
        return Trials(members, frozenset(differing))

    def _release(self, number: int, result: str | Rollback | Failure | None) -> None:
        trial = self._open[number]
        if isinstance(result, Rollback):
            try:
                return trial.start.go_back(result)
            except CannotWrite:
                raise
            except RunFailed as error:
                result = Failure.of(error)
        failure = result if isinstance(result, Failure) else None
        if failure:
            trial.start.outcome = ("failed", failure.cause)
        elif isinstance(result, str):
            trial.start.outcome = ("finished", result)
        del self._open[number]
        self._saver = None if self._saver is getattr(trial, "recorder", None) else self._saver
        trial.close()
        self._tell(Released(number, trial.standing(), isinstance(result, str), failure))

    def _tell(self, message: Any) -> None:
        pickled = pickle.dumps(message)
        try:
            with self._sending:  # The Trainer's own threads may print.
                self._connection.send_bytes(pickled)
        except ConnectionError:
            raise Aborted from None

    def _hear(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise Aborted from None


class _Relay(Display):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(0, quiet=True)
        self._say = say

    def say(self, line: str) -> None:
        self._say(line)


class _OpenTrial:
    """A start on a trial's directory."""

    def __init__(self, trial: Trial, stock: Stock, plan: Plan) -> None:
        self._monitor: Monitor = plan.record.monitor
        self.changes = stock.changes(plan.space.trainer(trial.values))
        trainer, options = with_changes(stock.built, self.changes), copy.copy(plan.options)
        trainer.micro_batch = trainer.micro_batch or math.ceil(trainer.batch_size / plan.record.workers)
        self.changes["micro_batch"] = trainer.micro_batch
        if parent := trial.parent:  # Once it has a checkpoint of its own, the parent's may be gone.
            folder = plan.folder / Trial(parent["trial"], 0, {}).name / checkpoints.name_at(parent["step"])
            options.fork = Pointer.to(folder) if trial.step is None else None
        record = provenance.with_settings(stock.record, trainer, options, stock.splits)
        with ExitStack() as stack:
            self.start = stack.enter_context(
                starting(trainer, options, stock.splits, record, plan.folder / trial.name, quiet=True, contested=False)
            )
            self.is_over = self.start.is_over()
            if not self.is_over:
                self.recorder = stack.enter_context(self.start.recording(None))
            if trial.step is None:
                repeat = plan.record.method["repeat"]
                board.write_hparams(self.start.folder, {n: v for n, v in trial.values.items() if n not in repeat})
            self._read_evaluations()
            self.close = stack.pop_all().close

    def task(self) -> Any:
        task = self.start.task()
        latest = self.start.keeper.latest
        if not latest or latest.step != self._heard_up_to:  # It has gone back.
            self._read_evaluations()
        return task

    def send(self, event: Event) -> None:
        self.recorder.send(event)
        if isinstance(event, Logged):
            self._heard_up_to = -1
            if event.is_evaluation:
                for split, values in event.splits.items():
                    for name, value in values.items():
                        self._note(history.Row(event.step, event.epoch, event.time, split, name, value))

    def standing(self) -> Standing:
        keeper, monitor = self.start.keeper, self._monitor
        step = keeper.latest.step if keeper.latest else None
        evaluations = [metrics for at, metrics in self._evaluations.items() if at <= (step or 0)]
        finite = [{name: v if math.isfinite(v) else None for name, v in one.items()} for one in evaluations]
        scored = [(score, place) for place, one in enumerate(evaluations) if (score := monitor.score(one)) is not None]
        return {
            "step": step,
            "epoch": self.start.epochs_at(step or 0),
            "curve": [one.get(monitor.key) for one in finite],
            "metrics": finite[min(scored)[1]] if scored else {},
            "bytes": keeper.size,
        }

    def _read_evaluations(self) -> None:
        self._evaluations: dict[int, dict[str, float]] = {}
        latest = self.start.keeper.latest
        self._heard_up_to = latest.step if latest else -1
        for row in history.as_rows(history.read(self.start.folder).slice(0, latest.history_rows)) if latest else ():
            if row.split in self.start.splits and row.split != "train":
                self._note(row)

    def _note(self, row: history.Row) -> None:
        if row.step:  # Before the first step, no value has taken effect.
            self._evaluations.setdefault(row.step, {})[metric_key(row.split, row.name)] = row.value
