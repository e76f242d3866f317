"""`ls.sweep`: from a Trainer and a space to a ranking of runs."""

import copy
import math
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from ctypes import c_ubyte
from functools import partial
from multiprocessing.sharedctypes import RawArray
from typing import Any

from lockstep.cluster.launcher import Launcher
from lockstep.cluster.sweeps.dispatcher import Dispatcher
from lockstep.cluster.sweeps.lane import Plan
from lockstep.cluster.sweeps.lanes import open_lanes
from lockstep.cluster.sweeps.packing import Packing
from lockstep.cluster.sweeps.population import Population
from lockstep.cluster.sweeps.roster import Roster
from lockstep.cluster.sweeps.searching import search_for
from lockstep.cluster.sweeps.space import Space
from lockstep.cluster.sweeps.stock import Shelf, Stock
from lockstep.cluster.sweeps.stopping import Stopping, stopping_for
from lockstep.datasets.errors import LockstepError, Refused, suggest
from lockstep.trainers import continuation, directory, provenance
from lockstep.trainers.display import format_path, format_time
from lockstep.trainers.durations import Duration
from lockstep.trainers.fields import recorded, without_credentials
from lockstep.trainers.lock import Lock
from lockstep.trainers.options import OPTIONS, Options
from lockstep.trainers.origin import Origin
from lockstep.trainers.preparation import own_copy
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps import ledger
from lockstep.trainers.sweeps.disk import Disk
from lockstep.trainers.sweeps.leaderboard import Leaderboard
from lockstep.trainers.sweeps.ledger import SweepRecord
from lockstep.trainers.sweeps.settings import SETTINGS, Settings
from lockstep.trainers.sweeps.sweep import Sweep
from lockstep.trainers.trainer import Trainer, plan

_NOTE_TIME_SECONDS = 5.0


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
    with Launcher(checked) as launcher:
        start = _Start(trainer, given, settings, checked, launcher)
        folder = directory.claim(checked.dir, f"{type(trainer).__name__}-sweep", "sweep")
        lock, signals = Lock(folder), Signals()
        with lock.hold(), signals.catching():
            start.run(folder, lock, signals, words)
    if signals.received:
        print(f"To resume, {how_to_resume(without_credentials(checked.dir or format_path(str(folder))))}", flush=True)
        signals.leave()
    return Sweep(folder)


class _Start:
    """One start on a sweep's directory. All that can be refused is, before it is touched."""

    def __init__(
        self, trainer: Trainer, given: Mapping[str, Any], settings: Settings, options: Options, launcher: Launcher
    ) -> None:
        self._began = time.monotonic()
        self._settings, self._options, self._launcher = settings, options, launcher
        self._trainer = trainer = own_copy(trainer, needs=("build_model", "step"))
        if trainer.monitor is None:
            raise Refused("A sweep ranks its trials by monitor, which is None. Set it, like monitor='loss:min'.")
        self._monitor = Monitor.parse(trainer.monitor)
        self._space = Space(trainer, given, settings.repeat)
        self._search = search_for(self._space, settings, self._monitor, trainer.seed)
        self._shelf = Shelf(options, partial(launcher.preparing, type(trainer)))
        self._first, first = self._first_stock()
        if self._monitor.split not in self._first.splits:
            raise Refused('A sweep ranks its trials by an evaluation set, and build_data returns none. Add "val".')
        continuation.choose_micro_batch(first.batch_size, first.micro_batch, None, options.worker_range[0])
        Origin(first, options).check()
        order, total = plan(first, self._first.splits["train"])
        self._stopping = self._stopping_for(math.ceil(total / Duration.parse(first.eval_every).steps(order)))

    def run(self, folder: Folder, lock: Lock, signals: Signals, words: dict[str, Any] | None) -> None:
        record = self._describe(words)
        if ledger.NAME in folder.entries():
            self._continue(record, SweepRecord.read(folder), folder)
        trials = ledger.read_trials(folder)
        board, before = Leaderboard(record, trials), record.seconds
        limit = Duration.parse(self._settings.time_limit).seconds if self._settings.time_limit else math.inf
        note_at = 0.0

        def tick() -> bool:
            nonlocal note_at
            record.seconds = before + time.monotonic() - self._began
            board.draw(record.seconds)
            if record.seconds > note_at:
                lock.check()
                record.write(folder)
                note_at = record.seconds + _NOTE_TIME_SECONDS
            return signals.received is not None or record.seconds > limit

        try:
            with closing(board):
                tick()
                record.status = (
                    "finished" if self._dispatch(folder, record, board, trials, signals, tick) else "stopped"
                )
        except BaseException as error:
            record.status = "failed" if isinstance(error, Exception) else "stopped"
            with suppress(LockstepError):
                lock.check()
                record.write(folder)
            raise
        record.write(folder)
        ending = "Finished" if record.status == "finished" else "Stopped" if signals.received else "Out of time"
        self._summarise(Sweep(folder), board, f"{ending} after {format_time(record.seconds)}: {board.counts()}.")

    def _dispatch(
        self,
        folder: Folder,
        record: SweepRecord,
        board: Leaderboard,
        trials: list[ledger.Trial],
        signals: Signals,
        tick: Callable[[], bool],
    ) -> bool:
        settings, search, say = self._settings, self._search, board.say
        repeats = math.prod(map(len, settings.repeat.values()))
        many = "trials" if settings.time_limit and not settings.trials else f"{search.most * repeats:,} trials"
        method = record.method
        say(
            f"{record.trainer} in {format_path(str(folder))}: {many} for the best {record.fields['monitor']}, "
            f"search={method['search']}, stopping={method['stopping']}"
        )
        repeated = {name: f"the mean over {values}" for name, values in method["repeat"].items()}
        for name, text in (record.space | repeated).items():
            say(f"  {name}: {text if len(text) < 200 else f'{text[:150]} ... {text[-40:]}'}")
        disk = Disk(folder, settings.max_gb, self._monitor, say)
        roster = Roster(folder, trials, self._space, search, self._stopping, self._monitor, disk, board)
        if trials:
            say(f"Continuing from {board.counts()}.")
        left = len(roster.open) + max(0, search.most * repeats - len(trials))
        if not left or tick():
            return not left
        packing = Packing(settings.pack, self._shelf.reads, say)
        if why := self._why_not_packed():
            say(f"Trials run unpacked, since {why}.")
            packing.size = 1
        shared = Plan(folder, record, self._space, self._options, self._shelf.by_number, RawArray(c_ubyte, 1))
        lanes, where = open_lanes(shared, self._launcher, min(left, settings.parallel or left), self._first)
        signals.install()  # ray.init sets its own handler for SIGTERM.
        packing.size = min(packing.size, max(2, math.ceil(left / len(lanes))))  # So that every lane has one.
        say(f"Training {where}{f', in packs of up to {packing.size}' * (packing.size > 1)}.")
        try:
            is_over = Dispatcher(shared, roster, self._shelf, packing, lanes).run(tick)
        finally:
            for lane in lanes:  # While the lock is held.
                lane.close()
        roster.check_failures(is_over=is_over)
        return is_over

    def _why_not_packed(self) -> str | None:
        trainer = self._trainer
        reasons = {
            "each has several workers": self._options.workers != 1,
            "they may roll back": trainer.rollbacks or "rollbacks" in self._space.fields,
            "fp16 scales each one's loss": trainer.precision == "fp16",
        }
        return next((why for why, applies in reasons.items() if applies and self._settings.pack > 1), None)

    def _first_stock(self) -> tuple[Stock, Trainer]:
        """The data for values that are the same at each start, and that the first trials are likely to share."""
        errors = []
        for values in self._space.examples():
            try:
                trainer = self._space.trainer(values)
                return self._shelf.stock_for(trainer), trainer
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _stopping_for(self, evaluations: int) -> Stopping:
        settings = self._settings
        if settings.stopping != "pbt":
            return stopping_for(settings.stopping, settings.grace, evaluations, self._monitor)
        if settings.repeat or self._search.learns:
            raise Refused("stopping=pbt searches by mutating single runs. Leave out repeat and search.")
        if settings.time_limit and not settings.trials:
            raise Refused("stopping=pbt needs the size of the population. Give trials=.")
        interval = settings.grace or math.ceil(evaluations / 20)
        return Population(self._space, self._search.most, interval, self._monitor, self._trainer.seed)

    def _describe(self, words: dict[str, Any] | None) -> SweepRecord:
        settings, trainer = self._settings, self._trainer
        whole = self._space.axes.keys() | settings.repeat.keys()
        fields = {name: value for name, value in provenance.recorded_fields(trainer).items() if name not in whole}
        defaults = provenance.defaults(trainer)
        named = {"search": settings.search, "stopping": settings.stopping}
        method = {name: part if isinstance(part, str) else type(part).__name__ for name, part in named.items()}
        population = {"trials": self._search.most} if settings.stopping == "pbt" else {}
        others = {"grace": settings.grace, "repeat": settings.repeat, "fork": self._options.fork, **population}
        return SweepRecord(
            trainer=type(trainer).__name__,
            fields=fields,
            space=self._space.describe(),
            method=method | recorded("repeat", others),
            data=copy.deepcopy(self._first.record.data),
            workers=self._options.worker_range[0],
            retrain={"words": words, "fields": {n: v for n, v in fields.items() if v != defaults.get(n, ...)}},
        )

    def _continue(self, new: SweepRecord, old: SweepRecord, folder: Folder) -> None:
        if not any(trial.metrics for trial in ledger.read_trials(folder)) and not self._has_checkpoint(folder):
            if ledger.changes(old, new, provenance.defaults(self._trainer)):
                ledger.forget(folder)  # A sweep in which nothing has worked has no past to rewrite.
            return
        if changes := ledger.changes(old, new, provenance.defaults(self._trainer)):
            raise Refused(
                f"{folder} holds a sweep whose trials these changes would not be comparable with:\n  "
                + "\n  ".join(changes)
                + "\nUndo them to continue it, or use another dir."
            )
        new.seconds, new.workers = old.seconds, old.workers

    @staticmethod
    def _has_checkpoint(folder: Folder) -> bool:
        return any((folder / trial.name / "checkpoints").entries() for trial in ledger.read_trials(folder))

    @staticmethod
    def _summarise(result: Sweep, board: Leaderboard, headline: str) -> None:
        lines = [headline, "", *board.ranking(), ""]
        if best := result.best:
            lines += [f"best     {format_path(best.dir)}", f"retrain  {result.command}"]
        for line in [*lines, f"tensorboard --logdir {shlex.quote(format_path(result.dir))}"]:
            board.say(line)
