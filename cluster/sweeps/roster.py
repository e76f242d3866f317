"""The trials of a sweep: makes them, records what becomes of them, and tells the searcher and the scheduler."""

import dataclasses
import math
import re
from itertools import product, takewhile
from typing import Any

from lockstep.cluster.sweeps.messages import Standing
from lockstep.cluster.sweeps.searching import Search
from lockstep.cluster.sweeps.space import Space, choices_of
from lockstep.cluster.sweeps.stopping import Stopping, Verdict
from lockstep.datasets.errors import RunFailed
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.disk import Disk
from lockstep.trainers.sweeps.leaderboard import Leaderboard
from lockstep.trainers.sweeps.ledger import Trial
from lockstep.trainers.sweeps.trials import Failure

_FEW, _MANY = 3, 10


@dataclasses.dataclass
class Roster:
    """Each change is in the sweep's directory before anything acts on it."""

    folder: Folder
    trials: list[Trial]
    space: Space
    search: Search
    stopping: Stopping
    monitor: Monitor
    disk: Disk
    board: Leaderboard

    def __post_init__(self) -> None:
        repeats = self.space.repeats
        self._repeats = [
            self.space.record(dict(zip(repeats, values, strict=True)))
            for values in product(*(choices_of(axis) or () for axis in repeats.values()))
        ]
        self.open: dict[int, Trial] = {}
        """Those that have not ended, in order."""
        self._has_value = any(trial.metrics for trial in self.trials)
        self._retried = len({trial.setting for trial in self.trials if trial.status == "failed"})
        for trial in self.trials:
            # While nothing has worked, the fault was likely not the values', and may be mended by now.
            if not trial.has_ended or (trial.status == "failed" and not self._has_value):
                trial.status, trial.cause, trial.traceback = "waiting", "", ""
        size = len(self._repeats)
        firsts = self.trials[::size]
        values = [{name: v for name, v in trial.values.items() if name not in repeats} for trial in firsts]
        self.search.resume(self.folder, values)
        for first, own in zip(firsts, values, strict=True):
            self._enrol(first.setting, own)
            self._report(first)
        self.decide()

    def add_setting(self) -> bool:
        """Says whether the searcher had one."""
        setting = len(self.trials) // len(self._repeats)
        values = self.search.suggest(setting) if setting < self.search.most else None
        if values is not None:
            self._enrol(setting, values)
        return values is not None

    @property
    def has_more(self) -> bool:
        return len(self.trials) // len(self._repeats) < self.search.most

    def update(self, trial: Trial, standing: Standing, status: str) -> None:
        vars(trial).update(standing, status=status)
        self._has_value = self._has_value or bool(trial.metrics)
        trial.write(self.folder)

    def end(self, trial: Trial, standing: Standing, status: str, failure: Failure | None = None) -> None:
        vars(trial).update(standing)
        if not failure and trial.curve and trial.curve[-1] is None:
            failure = Failure(f"Diverged: {self.monitor.key} was not finite at the last evaluation.")
        if failure:
            status, trial.cause, trial.traceback = "failed", failure.cause, failure.traceback
        self.update(trial, {}, status)
        del self.open[trial.number]
        self.board.ended(trial)
        self._report(trial)

    def decide(self) -> None:
        """Apply what the scheduler can decide by now to the trials that are not running."""
        while True:
            for child in self.stopping.advance():
                self._enrol(child.setting, child.values, child)
            stopped = [t for t in self.open.values() if t.status == "waiting" and self.verdict(t) is Verdict.STOP]
            if not stopped:
                return
            for trial in stopped:
                self.end(trial, {}, "stopped")

    def verdict(self, trial: Trial) -> Verdict:
        return self.stopping.verdict(trial)

    def check_failures(self, *, is_over: bool = False) -> None:
        """Raise if the first settings have all failed in one way, and their values are unlikely to be to blame."""
        firsts = self.trials[:: len(self._repeats)][: self._retried + _MANY]
        failed = list(takewhile(lambda trial: trial.status == "failed", firsts))
        new = len(failed) - self._retried
        if is_over and self.trials and all(trial.status == "failed" for trial in self.trials):
            headline = f"All {len(self.trials)} trials failed."
        elif not self._has_value and new >= _FEW and self._alike(failed, new >= _MANY):
            headline = (
                f"The first {len(failed)} trials failed in the same way, so the sweep stops. "
                "The same command tries them again, and then goes further."
            )
        else:
            return
        raise RunFailed(f"{headline} The first ended with:\n{(failed[0].traceback or failed[0].cause).rstrip()}")

    def _alike(self, failed: list[Trial], are_many: bool) -> bool:
        if are_many:
            return len({re.sub(r"[\d.]+", "", trial.cause) for trial in failed}) == 1
        causes = {trial.cause for trial in failed}
        return len(causes) == 1 and not Failure(causes.pop()).is_divergence and not self._share_a_value(failed)

    def _share_a_value(self, trials: list[Trial]) -> bool:
        varied = [name for name, axis in self.space.axes.items() if len(choices_of(axis) or "..") > 1]
        return any(all(trial.values[name] == trials[0].values[name] for trial in trials) for name in varied)

    def _enrol(self, setting: int, values: dict[str, Any], made: Trial | None = None) -> None:
        """Makes those of its trials that are not there yet."""
        first = setting * len(self._repeats)
        for number, repeated in enumerate(self._repeats, first):
            if number == len(self.trials):
                self.trials.append(made or Trial(number, setting, values | repeated))
                self.trials[-1].write(self.folder)
            if not self.trials[number].has_ended:
                self.open[number] = self.trials[number]
        if not made:
            self.stopping.add(self.trials[first : first + len(self._repeats)])

    def _report(self, trial: Trial) -> None:
        size = len(self._repeats)
        own = self.trials[trial.setting * size : (trial.setting + 1) * size]
        if all(one.has_ended for one in own):
            score = sum(one.score(self.monitor) for one in own) / size
            self.search.tell(trial.setting, self.monitor.sign * score if score < math.inf else None)
            self.disk.add(own)
