"""A worker's part in a sweep: one trial, or a pack of them, for as long as the sweep lets each go on."""

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from lockstep.datasets.errors import LockstepError
from lockstep.datasets.feed import Feed
from lockstep.trainers import memory, tracebacks
from lockstep.trainers.events import Asked, Event, Left, Link, Snapshot, Turn
from lockstep.trainers.learner import Diverged
from lockstep.trainers.loop import Loop
from lockstep.trainers.network import Network, at_work
from lockstep.trainers.storage import CannotWrite
from lockstep.trainers.sweeps.isolation import as_in, with_changes
from lockstep.trainers.sweeps.pack import Pack, Unpackable, check_packable
from lockstep.trainers.sweeps.watching import EVERYTHING, watching
from lockstep.trainers.tasks import Rank
from lockstep.trainers.trainer import Progress, Trainer, plan
from lockstep.trainers.training import Training


@dataclass(frozen=True)
class Failure:
    """Why a trial cannot go on."""

    cause: str
    traceback: str = ""

    @property
    def is_divergence(self) -> bool:
        return self.cause.startswith("Diverged: ")

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        if isinstance(error, LockstepError):
            return cls("Diverged: " * isinstance(error, Diverged) + _first_line(str(error)), str(error))
        return cls(_first_line(f"{type(error).__name__}: {error}"), tracebacks.describe(error))


def _first_line(text: str) -> str:
    line = text.partition("\n")[0].rstrip(": ")
    return line if len(line) < 500 else f"{line[:500]}..."


@dataclass(frozen=True)
class Member:
    trial: int
    changes: dict[str, Any]
    """The attributes in which its Trainer differs from the one that built the data."""
    training: Training


@dataclass(frozen=True)
class Trials:
    """The `Task`. Each member's result is sent as it leaves."""

    members: list[Member]
    differing: frozenset[str]
    """The attributes in which the members differ from each other."""

    def run(self, rank: Rank) -> Unpackable | None:
        """`rank.trainer` is the one that built the data."""
        turns, first = _Turns(rank), self.members[0]
        trainers = [with_changes(rank.trainer, member.changes) for member in self.members]
        with as_in(rank.trainer, first.changes):
            if len(trainers) == 1:
                self._alone(replace(rank, trainer=trainers[0], link=turns.link(first.trial)), turns)
                return None
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    _Together(self, rank, turns).run(trainers)
            except Unpackable as why:
                return Unpackable(why.reason, why.field)
            return None

    def _alone(self, rank: Rank, turns: _Turns) -> None:
        [member] = self.members
        result: Any
        try:
            result = member.training.run(rank, lambda: bool(turns.ask([member.trial])))
        except Diverged as error:
            if rank.group.size > 1:  # The others may be waiting for this rank.
                raise
            result = Failure.of(error)
        turns.send(member.trial, Left(result))


class _Turns:
    """Lets several trials send over one link."""

    def __init__(self, rank: Rank) -> None:
        self._link, self._is_first = rank.link, rank.group.rank == 0
        self._turn: int | None = None
        self._began, self._seconds = time.monotonic(), 0.0

    def link(self, trial: int) -> Link:
        return _Link(self, trial, self._link)

    def send(self, trial: int, event: Event) -> None:
        if self._is_first and trial != self._turn:
            self._turn = trial
            self._link.send(Turn(trial))
        if self._is_first or isinstance(event, Snapshot):
            self._link.send(event)

    def ask(self, trials: list[int]) -> list[int]:
        """Those that go on."""
        self._seconds = self._seconds or time.monotonic() - self._began
        if self._is_first:
            self._link.send(Asked(trials, self._seconds))
        return self._link.answer()


class _Link:
    def __init__(self, turns: _Turns, trial: int, link: Link) -> None:
        self._turns, self._trial = turns, trial
        self.wait_until_saved, self.stop_requested, self.answer = (
            link.wait_until_saved,
            link.stop_requested,
            link.answer,
        )

    def send(self, event: Event) -> None:
        self._turns.send(self._trial, event)


class _Together:
    """The loops of a pack. One that starts from a later checkpoint joins when the others have come that far."""

    def __init__(self, task: Trials, rank: Rank, turns: _Turns) -> None:
        self._task, self._rank, self._turns = task, rank, turns
        self._loops: dict[int, Loop] = {}
        self._misread: Unpackable | None = None

    def run(self, trainers: list[Trainer]) -> None:
        rank, members = self._rank, self._task.members
        lead = with_changes(trainers[0], {})
        options = members[0].training.options
        if options.compile or lead.micro_batch == "auto":
            raise Unpackable("compile is set" if options.compile else "micro_batch is auto")
        order, total = plan(lead, rank.splits["train"])
        progress = Progress(0, total, order)
        with ExitStack() as stack:
            feeds = stack.enter_context(replace(rank, trainer=lead).working(progress, options))
            memory.keep_data_on_card(feeds, rank.group, options)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(watching(rank.trainer, self._read_by("a function of its data")))
            with watching(lead, self._read_by("build_model")), self._sharing():
                network = Network(lead, rank.group)
            lead._sealed = True
            for member, trainer in zip(members, trainers, strict=True):
                with self._failing(member.trial), at_work(trainer, progress, rank.group.device):
                    own = replace(rank, trainer=trainer, link=self._turns.link(member.trial))
                    loop = self._loops[member.trial] = Loop(member.training, own, feeds)
                    check_packable(loop.learner)
                    if loop.hooks.watch("after_step") or loop.hooks.watch("after_epoch"):
                        raise Unpackable("a hook has after_step or after_epoch")
                    loop.begin()
            self._settle(list(self._loops))
            if self._loops:
                stack.enter_context(watching(lead, self._read_by("step")))
                self._train(network, feeds, progress)

    def _train(self, network: Network, feeds: Mapping[str, Feed], progress: Progress) -> None:
        step = min(loop.standing.step for loop in self._loops.values())
        packed: dict[int, Loop] = {}
        with closing(feeds["train"].steps(progress.order, step, progress.total_steps)) as shares:
            while self._loops:
                before = time.perf_counter()
                with self._sharing():
                    share = next(shares)
                    now = time.perf_counter()
                    present = {trial: loop for trial, loop in self._loops.items() if loop.standing.step == step}
                    if present and present != packed:
                        pack = Pack(network, [loop.learner for loop in present.values()], self._rank.group.device)
                        if not present.keys() <= packed.keys():
                            pack.verify(step, share)
                        packed = present
                    wishes = [loop.wishes(now) for loop in present.values()]
                    outcomes = pack.train(step, share, wishes) if present else []
                    if present and all(loop.needs_only_means for loop in present.values()):
                        for split in feeds.keys() - {"train"}:
                            sums = pack.evaluate(split, feeds[split], self._rank.link.stop_requested)
                            for loop, own in zip(present.values(), sums, strict=True):
                                loop.evaluator.known[split] = own
                step, due = step + 1, []
                for (trial, loop), outcome in zip(present.items(), outcomes, strict=True):
                    try:
                        if loop.count(outcome, now, now - before, share) or not loop.has_steps:
                            due.append(trial)
                    except Exception as error:
                        self._fail(trial, error)
                if due:
                    self._settle(due)

    def _settle(self, trials: list[int]) -> None:
        """Those that are at their end leave, and the sweep says which of the rest do."""
        asking = []
        for trial in trials:
            if self._loops[trial].has_steps:
                asking.append(trial)
            else:
                self._leave(trial)
        staying = self._turns.ask(asking) if asking else []
        for trial in asking:
            if trial not in staying:
                self._leave(trial)

    def _leave(self, trial: int) -> None:
        with self._failing(trial):
            self._turns.send(trial, Left(self._loops.pop(trial).finish()))

    @contextmanager
    def _failing(self, trial: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(trial, error)

    def _fail(self, trial: int, error: Exception) -> None:
        """An error in one trial's own work ends only that trial."""
        if isinstance(error, Unpackable | CannotWrite) or self._misread:
            raise self._misread or error
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise Unpackable("the pack ran out of memory")
        self._loops.pop(trial, None)
        self._turns.send(trial, Left(Failure.of(error)))

    @contextmanager
    def _sharing(self) -> Iterator[None]:
        """An error in the work of all may be the pack's doing. If not, it shows again in each trial alone."""
        try:
            yield
        except Unpackable, CannotWrite:
            raise
        except Exception as error:
            raise self._misread or Unpackable(
                f"a pack fails with {Failure.of(error).cause.partition('. ')[0]}"
            ) from None
        if self._misread:  # The Trainer's code has caught it.
            raise self._misread

    def _read_by(self, reader: str) -> Any:
        def read(name: str) -> None:
            if name in self._task.differing or (name == EVERYTHING and self._task.differing):
                whole = name == EVERYTHING
                what = "all of the Trainer's fields" if whole else name
                self._misread = Unpackable(f"{reader} reads {what}", None if whole else name)
                raise self._misread

        return read
