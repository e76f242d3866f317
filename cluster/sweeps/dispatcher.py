"""Keeps every lane busy: hands out trials, and answers whether each goes on.

A trial whose verdict is not yet known is paused at its checkpoint, so that no lane waits for another.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

from lockstep.cluster.sweeps.lanes import Handle
from lockstep.cluster.sweeps.messages import Assignment, Free, Question, Released, Said
from lockstep.cluster.sweeps.packing import Packing
from lockstep.cluster.sweeps.plan import SAVE_AND_STOP, Plan
from lockstep.cluster.sweeps.roster import Roster
from lockstep.cluster.sweeps.stock import Shelf
from lockstep.cluster.sweeps.stopping import Verdict
from lockstep.datasets.errors import NoRoom
from lockstep.trainers.durations import Duration
from lockstep.trainers.storage import CannotWrite
from lockstep.trainers.sweeps.ledger import Trial
from lockstep.trainers.sweeps.pack import Unpackable
from lockstep.trainers.sweeps.trials import Failure

_TICK_SECONDS = 0.1
_PACKS_AHEAD = 8
_LEAST_OPEN = 64


@dataclass(eq=False)
class _Seat:
    lane: Handle
    assigned: list[Trial] = field(default_factory=list)
    """Empty while it is free."""
    holds: set[int] = field(default_factory=set)
    """Those of them that it has not released."""
    stock: Any = None
    """Held here, so that it outlasts its place on the shelf."""
    asking: list[Trial] = field(default_factory=list)
    answer_by: float = 0.0


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        roster: Roster,
        shelf: Shelf,
        packing: Packing,
        lanes: list[Handle],
        more: Callable[[], list[Handle]],
    ) -> None:
        self._plan, self._roster, self._shelf, self._packing = plan, roster, shelf, packing
        self._seats, self._more = list(map(_Seat, lanes)), more
        self._say = roster.board.say
        self._deaths: Counter[int] = Counter()
        self._error: Exception | None = None
        self._hang_seconds = Duration.parse(plan.options.hang_after).seconds

    def run(self, tick: Callable[[], bool]) -> bool:
        """Says whether all trials have ended. `tick` is called often, and says whether to save and stop."""
        while True:
            if tick() or self._error:
                self._plan.order[0] = SAVE_AND_STOP
            self._roster.decide()
            self._answer()
            if not self._plan.order[0] and all(seat.assigned for seat in self._seats) and (new := self._more()):
                self._seats += map(_Seat, new)
                self._say(f"Going on with {len(self._seats)} at a time.")
            while not self._plan.order[0] and (free := [seat for seat in self._seats if not seat.assigned]):
                if not (trials := self._next(len(free))):
                    break
                self._assign(free[0], trials)
                self._roster.decide()
                if tick():  # Building data may take long.
                    break
            if not (busy := [seat for seat in self._seats if seat.assigned]):
                break
            self._listen(busy)
        if self._error:
            raise self._error
        return not self._roster.open and (not self._roster.has_more or not tick())

    def _ready(self) -> list[Trial]:
        roster = self._roster
        return [t for t in roster.open.values() if t.status == "waiting" and roster.verdict(t) is Verdict.GO]

    def _next(self, free: int) -> list[Trial]:
        """The first full pack, with new trials to fill it if need be. Of what is left at the end, an even share."""
        roster, packing, ready = self._roster, self._packing, self._ready()
        most_open = max(_LEAST_OPEN, _PACKS_AHEAD * packing.size * len(self._seats))
        # A searcher that learns should not be asked long before a trial can start.
        most_new = packing.size * (1 if roster.search.learns else _PACKS_AHEAD)
        while True:
            groups = packing.groups(ready)
            for group in groups:
                if len(group) >= (size := packing.size_for(group[0])):
                    return group[:size]
            has_room = len(roster.open) < most_open and sum(trial.step is None for trial in ready) < most_new
            first_new = len(roster.trials)
            if not (has_room or (not ready and free == len(self._seats))) or not roster.add_setting():
                break
            ready += roster.trials[first_new:]
        if not groups:
            return []
        return groups[0] if len(groups) >= free else groups[0][: math.ceil(len(ready) / free)]

    def _assign(self, seat: _Seat, trials: list[Trial]) -> None:
        space, first = self._plan.space, trials[0]
        try:
            stock = self._shelf.stock_for(space.trainer(first.values))
            if stock.is_for_one_start:
                self._shelf.use_up(stock)
            trials = [first, *filter(lambda trial: self._suits(stock, trial), trials[1:])]
            seat.lane.assign(Assignment(trials, stock.number), stock)
        except CannotWrite:
            raise
        except (Exception, SystemExit) as error:
            self._end(first, {}, "failed", Failure.of(error))
            return
        seat.assigned, seat.holds, seat.stock = trials, {trial.number for trial in trials}, stock
        for trial in trials:
            trial.status = "running"

    def _suits(self, stock: Any, trial: Trial) -> bool:
        try:
            return bool(stock.suits(self._plan.space.trainer(trial.values)))
        except Exception:  # It fails in its own turn.
            return False

    def _answer(self) -> None:
        roster, now = self._roster, time.monotonic()
        for seat in [seat for seat in self._seats if seat.asking]:
            verdicts = {trial.number: roster.verdict(trial) for trial in seat.asking}
            others_work = any(other.assigned and not other.asking for other in self._seats)
            if Verdict.WAIT in verdicts.values() and others_work and now < seat.answer_by and not self._plan.order[0]:
                continue
            going = [number for number, verdict in verdicts.items() if verdict is Verdict.GO]
            # What is left of a pack does better in a new one, with what is left of others.
            is_thin = len(going) < len(verdicts) and len(seat.holds) - len(verdicts) + len(going) < self._packing.size
            if self._plan.order[0] or (is_thin and (roster.has_more or self._ready() or len(self._seats) > 1)):
                going = []
            seat.asking = []
            try:
                seat.lane.connection.send(going)
            except OSError:
                continue  # Its death shows when it is next listened to.
            seat.lane.touch()

    def _listen(self, busy: list[_Seat]) -> None:
        now = time.monotonic()
        timeout = min([_TICK_SECONDS, *(max(0.0, seat.answer_by - now) for seat in busy if seat.asking)])
        heard = wait([seat.lane.connection for seat in busy], timeout)
        for seat in busy:
            try:
                while seat.assigned and seat.lane.connection in heard and seat.lane.connection.poll():
                    self._hear(seat, seat.lane.connection.recv())
            except EOFError, ConnectionError:
                self._lose(seat, f"its process {seat.lane.renew()}. It crashed, or ran out of memory.")
            if seat.assigned and not seat.asking and (silent := seat.lane.seconds_silent()) > self._hang_seconds:
                seat.lane.renew()
                self._lose(seat, f"it hung, with no progress for {silent:.0f} s (hang_after sets the limit).")

    def _hear(self, seat: _Seat, message: Question | Released | Said | Free) -> None:
        roster = self._roster
        if isinstance(message, Said):
            self._say(message.line)
        elif isinstance(message, Question):
            seat.asking = [roster.trials[number] for number in message.trials]
            seat.answer_by = time.monotonic() + message.seconds
            for trial in seat.asking:
                roster.update(trial, message.trials[trial.number], "running")
        elif isinstance(message, Released):
            seat.holds.discard(message.trial)
            trial = roster.trials[message.trial]
            if message.is_finished or message.failure:
                self._end(trial, message.standing, "finished", message.failure)
            else:
                roster.update(trial, message.standing, "waiting")
        else:
            if message.is_spoilt:
                seat.lane.renew()
            self._free(seat, message.trouble)

    def _free(self, seat: _Seat, trouble: Exception | None) -> None:
        if isinstance(trouble, Unpackable):
            self._packing.learn(seat.assigned, trouble)
        elif isinstance(trouble, NoRoom) and len(self._seats) > 1:
            self._seats.remove(seat)
            seat.lane.hang_up()
            self._say(f"Going on with {len(self._seats)} at a time: {trouble}")
        elif trouble:
            self._error = self._error or trouble
        for number in seat.holds:
            self._roster.update(self._roster.trials[number], {}, "waiting")
        seat.assigned, seat.holds, seat.asking, seat.stock = [], set(), [], None

    def _lose(self, seat: _Seat, cause: str) -> None:
        """The first time, a pack starts again as it was."""
        trials, most = [self._roster.trials[number] for number in sorted(seat.holds)], self._plan.options.max_failures
        self._deaths.update(seat.holds)
        deaths = max((self._deaths[number] for number in seat.holds), default=0)
        if len(trials) > 1 and deaths > min(1, most):
            self._deaths.subtract({number: self._deaths[number] for number in seat.holds})
            return self._free(seat, Unpackable(f"a pack was lost: {cause}"))
        self._free(seat, None)
        if deaths > most:
            self._end(trials[0], {}, "failed", Failure(cause[0].upper() + cause[1:]))
        elif trials:
            numbers = ", ".join(str(trial.number) for trial in trials)
            self._say(f"trial {numbers}: Restarting from the latest checkpoint ({deaths} of {most}): {cause}")

    def _end(self, trial: Trial, standing: dict[str, Any], status: str, failure: Failure | None) -> None:
        self._roster.end(trial, standing, status, failure)
        if trial.status == "failed":
            self._roster.check_failures()
