"""Early stopping by a Tune scheduler, decided as if the settings had run one after another.

A setting's result is shown to the scheduler only once every earlier setting has come as far, or has ended. So the
decisions do not depend on how many trials run at once, on their speed, or on a crash; and since they follow from
the trials' curves alone, the scheduler needs no saving.
"""

import copy
import math
from dataclasses import dataclass, field
from enum import Enum
from statistics import fmean
from typing import Any

from ray.tune import schedulers

from lockstep.cluster import ray_internals
from lockstep.cluster.ray_internals import TrialScheduler
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.generators import borrowed
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.sweeps.ledger import Trial

_REDUCTION = 3
_CLOCK = "training_iteration"


class Verdict(Enum):
    GO = "go"
    WAIT = "wait"
    STOP = "stop"


class Stopping:
    """Lets every trial run to its end."""

    def add(self, trials: list[Trial]) -> None:
        """The trials of the next setting. Their curves and statuses are read as they change."""

    def advance(self) -> list[Trial]:
        """Decide what can be decided. Gives any trials that this makes."""
        return []

    def verdict(self, trial: Trial) -> Verdict:
        """For a trial that has not ended, where its curve is."""
        return Verdict.GO


def stopping_for(given: Any, grace: int | None, evaluations: int, monitor: Monitor) -> Stopping:
    """`evaluations` is the length of a trial that is not stopped."""
    grace = grace or math.ceil(evaluations / _REDUCTION**3)
    if given == "none":
        return Stopping()
    if given == "asha":
        asha = schedulers.ASHAScheduler(max_t=grace * _REDUCTION**20, grace_period=grace, reduction_factor=_REDUCTION)
        return Scheduled(asha, monitor, {grace * _REDUCTION**rung for rung in range(20)})
    if given == "median":
        return Scheduled(schedulers.MedianStoppingRule(_CLOCK, grace_period=grace), monitor, range(grace, 2**62))
    if not isinstance(given, TrialScheduler):
        known = suggest(given, ["asha", "median", "pbt", "none"]) if isinstance(given, str) else "Give a scheduler."
        raise Refused(f"stopping={given!r} is not valid. {known}")
    pausing = schedulers.HyperBandScheduler | schedulers.PopulationBasedTraining | schedulers.ResourceChangingScheduler
    if isinstance(given, pausing):
        raise Refused(f"{type(given).__name__} needs Tune's own controller. Use stopping='asha' or stopping='pbt'.")
    if ray_internals.clock_of(given) not in (_CLOCK, None):
        raise Refused(f"Give the scheduler time_attr={_CLOCK!r}, which counts evaluations on any machine alike.")
    return Scheduled(copy.deepcopy(given), monitor, range(1, 2**62))


@dataclass(eq=False)
class _Setting:
    """Stands for a Tune trial."""

    trial_id: str
    trials: list[Trial]
    config: dict[str, Any] = field(default_factory=dict)
    status: str = "RUNNING"
    shown: int = 0
    """How many of its results the scheduler has seen."""
    stopped_at: float = math.inf

    def next_value(self) -> float | None:
        """The mean over its trials, in which one that has finished keeps its last value. None if it must wait."""
        if any(len(trial.curve) <= self.shown and not trial.has_ended for trial in self.trials):
            return None
        values = [
            None if len(t.curve) <= self.shown and t.status == "failed" else t.curve[: self.shown + 1][-1:]
            for t in self.trials
        ]
        return fmean(value[0] if value and value[0] is not None else math.nan for value in values)

    @property
    def is_over(self) -> bool:
        return self.stopped_at < math.inf or all(t.has_ended and len(t.curve) <= self.shown for t in self.trials)


class Scheduled(Stopping):
    """It also stands for Tune's controller."""

    def __init__(self, scheduler: TrialScheduler, monitor: Monitor, gates: set[int] | range) -> None:
        """Only after so many evaluations as `gates` has may the scheduler stop a trial."""
        self._scheduler = scheduler
        self._key, self._gates = monitor.key, gates
        metric, mode = ray_internals.goal_of(scheduler, monitor)
        scheduler.set_search_properties(metric, None)
        scheduler.set_search_properties(None, mode)
        self._settings: list[_Setting] = []
        self._open: list[_Setting] = []

    def add(self, trials: list[Trial]) -> None:
        setting = _Setting(str(trials[0].setting), trials, trials[0].values)
        self._settings.append(setting)
        self._open.append(setting)
        with borrowed(trials[0].setting):  # ASHA draws a bracket.
            self._scheduler.on_trial_add(self, setting)

    def advance(self) -> list[Trial]:
        limit = math.inf
        for setting in self._open:
            while setting.shown < limit and not setting.is_over and (value := setting.next_value()) is not None:
                setting.shown += 1
                if math.isfinite(value):
                    result = {_CLOCK: setting.shown, self._key: value}
                    stop = self._scheduler.on_trial_result(self, setting, result) in ("STOP", "PAUSE")
                else:  # The scheduler never sees it, so it cannot upset the others.
                    stop = setting.shown in self._gates
                if stop:
                    setting.stopped_at = setting.shown
            if not setting.is_over:
                limit = min(limit, setting.shown)
        self._open = [setting for setting in self._open if not setting.is_over]
        return []

    def verdict(self, trial: Trial) -> Verdict:
        setting, evaluations = self._settings[trial.setting], len(trial.curve)
        if evaluations not in self._gates:
            return Verdict.GO
        if setting.stopped_at <= evaluations:
            return Verdict.STOP
        return Verdict.GO if setting.shown >= evaluations else Verdict.WAIT

    def get_live_trials(self) -> list[_Setting]:
        return self._open

    def get_trials(self) -> list[_Setting]:
        return self._settings
