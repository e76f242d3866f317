"""A lane takes one assignment after another, and writes the directories of its trials as `ls.fit` would."""

import pickle
from collections.abc import Callable
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any

from lockstep.cluster.sweeps.messages import Assignment, Free, Question, Released, Said
from lockstep.cluster.sweeps.open_trial import OpenTrial
from lockstep.cluster.sweeps.plan import ABORT, Plan
from lockstep.cluster.sweeps.stock import Stock, same
from lockstep.datasets.errors import NoRoom, RunFailed
from lockstep.datasets.splits import serving
from lockstep.trainers.display import Display
from lockstep.trainers.events import Asked, Event, Left, Snapshot, Turn
from lockstep.trainers.lock import InUse
from lockstep.trainers.loop import Rollback
from lockstep.trainers.recorder import Recorder
from lockstep.trainers.storage import CannotWrite
from lockstep.trainers.sweeps.ledger import Trial
from lockstep.trainers.sweeps.pack import Unpackable
from lockstep.trainers.sweeps.trials import Failure, Member, Trials
from lockstep.trainers.writer import Writer

Carrier = Callable[[Stock, Callable[[], Trials], Writer], Unpackable | None]
"""Runs the task on the lane's workers. It is made anew for each try."""


class Aborted(BaseException):
    """The sweep ends without saving."""


class Lane(Writer):
    """As a `Writer`, it hands each event to the recorder of the trial whose turn it is."""

    restart_point = Recorder.restart_point

    def __init__(self, plan: Plan, connection: Connection, carry: Carrier, pulse: Any) -> None:
        """`pulse` is a shared number that moves while the trials do."""
        self._plan, self._connection, self._carry, self._pulse = plan, connection, carry, pulse
        self._sending = Lock()
        self._open: dict[int, OpenTrial] = {}
        self._saver: Recorder | None = None
        self._turn = -1
        self.display, self.signals = _Relay(self.say), None
        self.directory = plan.folder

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

    @property
    def has_work(self) -> bool:
        return bool(self._open)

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
        except (CannotWrite, InUse, NoRoom) as error:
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
            opened = self._open[trial.number] = OpenTrial(trial, stock, self._plan)
        except CannotWrite:
            raise
        except InUse:  # The sweep cannot go on without it, since its results decide what becomes of later trials.
            raise InUse(
                f"{self._plan.folder / trial.name} is in use: another start is running there. "
                "Once that has ended, the same command continues the sweep."
            ) from None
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
        except EOFError, ConnectionError:
            raise Aborted from None


class _Relay(Display):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(0, quiet=True)
        self._say = say

    def say(self, line: str) -> None:
        self._say(line)
