"""`ls.sweep`: from a Trainer and a space to a ranking of runs."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from ctypes import c_ubyte
from multiprocessing.sharedctypes import RawArray
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.cluster.sweeps.design import Design
from lockstep.cluster.sweeps.dispatcher import Dispatcher
from lockstep.cluster.sweeps.lanes import Lanes
from lockstep.cluster.sweeps.packing import Packing
from lockstep.cluster.sweeps.plan import Plan
from lockstep.cluster.sweeps.roster import Roster
from lockstep.datasets.errors import LockstepError, Refused, suggest
from lockstep.trainers import control, directory, inbox
from lockstep.trainers.display import format_path, terminal
from lockstep.trainers.durations import Duration
from lockstep.trainers.fields import without_credentials
from lockstep.trainers.lock import Lock
from lockstep.trainers.options import OPTIONS, Options
from lockstep.trainers.signals import NOTICE, Signals
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.disk import Disk
from lockstep.trainers.sweeps.leaderboard import Leaderboard
from lockstep.trainers.sweeps.settings import MOST_TRIALS, SETTINGS, Settings
from lockstep.trainers.sweeps.sweep import Sweep
from lockstep.trainers.trainer import Trainer

_NOTE_SECONDS = 5.0


def sweep(trainer: Trainer, space: Mapping[str, Any], trials: int | None = None, **options: Any) -> Sweep:
    """Search the values in `space` for the best `monitor`, or continue the sweep in `dir`.

    Takes the settings that docs/sweeps.md lists, and for each trial the options of `ls.fit`.
    On Ctrl-C it saves and raises KeyboardInterrupt; on SIGTERM it saves and raises SystemExit.
    """
    for name in options.keys() - SETTINGS.keys() - OPTIONS.keys():
        raise Refused(f"There is no option {name!r}. {suggest(name, SETTINGS | OPTIONS)}")
    settings = Settings(trials=trials, **{name: options.pop(name) for name in options.keys() & SETTINGS.keys()})
    return run_sweep(trainer, space, settings, options, None, lambda dir: f"call ls.sweep again with dir={dir!r}")


def run_sweep(
    trainer: Trainer,
    given: Mapping[str, Any],
    settings: Settings,
    options: Mapping[str, Any],
    words: dict[str, Any] | None,
    how_to_resume: Callable[[str], str],
) -> Sweep:
    """`sweep`, with the words of the caller's command line that would train a single run."""
    checked = Options(**{"keep": 1, **options})
    checked.workers = checked.worker_range[0]  # More trials at a time do better than more workers for each.
    began, signals = time.monotonic(), Signals(quiet=bool(terminal()))
    with Launcher(checked) as launcher:
        design = Design(trainer, given, settings, checked, launcher)
        folder = directory.claim(checked.dir, f"{type(trainer).__name__}-sweep", "sweep")
        with (lock := Lock(folder)).hold(), control.obeying(folder, signals):
            inbox.close_all(folder)
            _Start(design, folder, lock, signals, words, began).run(launcher)
    if signals.received:
        print(f"To resume, {how_to_resume(without_credentials(checked.dir or format_path(str(folder))))}", flush=True)
        signals.leave()
    return Sweep(folder)


class _Start:
    """One start on a sweep's directory, whose lock is held."""

    def __init__(
        self, design: Design, folder: Folder, lock: Lock, signals: Signals, words: dict[str, Any] | None, began: float
    ) -> None:
        self._design, self._folder, self._lock, self._signals = design, folder, lock, signals
        self._record, self._trials = design.open(folder, words)
        self._board = Leaderboard(self._record, self._trials)
        self._owes_notice = bool(terminal())  # The live ranking would erase it, if the handler wrote it.
        limit = design.settings.time_limit
        self._limit = Duration.parse(limit).seconds if limit else math.inf
        self._began, self._note_at = began - self._record.seconds, 0.0

    def run(self, launcher: Launcher) -> None:
        record, board = self._record, self._board
        try:
            with closing(board):
                self._tick()
                record.status = "finished" if self._dispatch(launcher) else "stopped"
        except BaseException as error:
            record.status = "failed" if isinstance(error, Exception) else "stopped"
            with suppress(LockstepError):
                self._note()
            raise
        self._note()
        ending = "Finished" if record.status == "finished" else "Stopped" if self._signals.received else "Out of time"
        board.summarise(ending, Sweep(self._folder))

    def _dispatch(self, launcher: Launcher) -> bool:
        """Says whether all trials have ended."""
        design, folder, board = self._design, self._folder, self._board
        settings, say = design.settings, board.say
        total = design.search.most * math.prod(len(design.space.listed()[name]) for name in settings.repeat)
        board.introduce(format_path(str(folder)), None if total >= MOST_TRIALS and settings.time_limit else total)
        disk = Disk(folder, settings.max_gb, design.monitor, say)
        roster = Roster(folder, self._trials, design.space, design.search, design.stopping, design.monitor, disk, board)
        if self._trials:
            say(f"Continuing from {board.counts()}.")
        left = len(roster.open) + max(0, total - len(self._trials))
        if not left or self._tick():
            return not left
        if remark := design.first_stock.remark(design.space.fields):
            say(remark)
        if why := settings.pack > 1 and design.why_not_packed():
            say(f"Trials run unpacked, since {why}.")
        plan = Plan(folder, self._record, design.space, design.options, design.shelf.by_number, RawArray(c_ubyte, 1))
        with Lanes(plan, launcher, min(left, settings.parallel or left), design.first_stock, say) as lanes:
            first = lanes.more()
            self._signals.install()  # ray.init sets its own handler for SIGTERM.
            size = 1 if why else min(settings.pack, max(2, math.ceil(left / len(first))))  # A pack for every lane.
            say(f"Training {len(first)} at a time, {lanes.where}{f', in packs of up to {size}' * (size > 1)}.")
            packing = Packing(size, design.shelf.reads, say)
            is_over = Dispatcher(plan, roster, design.shelf, packing, first, lanes.more).run(self._tick)
        roster.check_failures(is_over=is_over)
        return is_over

    def _tick(self) -> bool:
        """Says whether to save and stop."""
        seconds = self._record.seconds = time.monotonic() - self._began
        if self._signals.received and self._owes_notice:
            self._owes_notice = False
            self._board.say(NOTICE)
        self._board.draw()
        if seconds > self._note_at:
            self._note()
            self._note_at = seconds + _NOTE_SECONDS
        return self._signals.received is not None or seconds > self._limit

    def _note(self) -> None:
        self._lock.check()
        self._record.write(self._folder)
