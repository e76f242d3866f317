"""Population-based training, in rounds that all members complete together, so that it too is repeatable.

A member that falls behind is stopped. A new trial takes its place: a fork of a leader, with mutated values.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

from lockstep.cluster import ray_internals
from lockstep.cluster.ray_internals import Float
from lockstep.cluster.sweeps.space import Space, choices_of
from lockstep.cluster.sweeps.stopping import Stopping, Verdict
from lockstep.datasets.errors import Refused
from lockstep.datasets.generators import borrowed
from lockstep.datasets.seeds import derive
from lockstep.trainers.ranking import Monitor
from lockstep.trainers.sweeps.ledger import Trial

_QUANTILE = 0.25


class Population(Stopping):
    def __init__(self, space: Space, size: int, interval: int, monitor: Monitor, seed: int) -> None:
        """A round is `interval` evaluations long."""
        self._space, self._size, self._interval, self._sign, self._seed = space, size, interval, monitor.sign, seed
        # A whole number or a name may decide the model's shape, which a fork cannot change.
        self._mutations = {
            name: sorted(values) if values else axis
            for name, axis in space.axes.items()
            if (all(type(v) is float for v in values) if (values := choices_of(axis)) else isinstance(axis, Float))
        }
        if not self._mutations or size < 2:
            raise Refused("stopping=pbt needs two trials or more, and a field of floats to mutate, like lr.")
        self._members: list[Trial] = []
        self._children: dict[tuple[int, int], Trial] = {}
        """By the round's evaluations, and the trial that each replaces."""
        self._replaced: set[int] = set()
        self._decided = self._count = 0

    def add(self, trials: list[Trial]) -> None:
        [trial] = trials
        self._count += 1
        if trial.parent:
            self._children[trial.parent["evaluations"], trial.parent["replaces"]] = trial
        else:
            self._members.append(trial)

    def advance(self) -> list[Trial]:
        made: list[Trial] = []
        while len(self._members) == self._size:
            end = self._decided + self._interval
            if not any(_length(t) >= end for t in self._members):
                break
            if any(_length(t) < end and not t.has_ended for t in self._members):
                break
            made += self._decide(end)
            self._decided = end
        return made

    def verdict(self, trial: Trial) -> Verdict:
        if trial.number in self._replaced:
            return Verdict.STOP
        if _length(trial) >= self._decided + self._interval:
            return Verdict.WAIT
        # Its next checkpoint would replace the one that a fork has yet to start from.
        forks = [t for t in self._members if t.parent and t.parent["trial"] == trial.number]
        return Verdict.WAIT if any(t.step is None and not t.has_ended for t in forks) else Verdict.GO

    def _decide(self, end: int) -> list[Trial]:
        def score(trial: Trial) -> float:
            value = trial.curve[end - _length(trial) - 1] if _length(trial) >= end else None
            return math.inf if value is None else self._sign * value

        racing = [t for t in self._members if t.status != "finished" or _length(t) > end]
        racing.sort(key=lambda trial: (score(trial), trial.number))
        count = min(math.ceil(len(racing) * _QUANTILE), len(racing) // 2)
        leaders = [t for t in racing[:count] if score(t) < math.inf and not t.has_ended]
        made = []
        for place, loser in enumerate(racing):
            if place < len(racing) - count and score(loser) < math.inf:
                continue
            if not (child := self._children.get((end, loser.number))):
                if not leaders:
                    continue
                made.append(child := self._fork(leaders, loser, end))
            self._members[[t.number for t in self._members].index(loser.number)] = child
            self._replaced.add(loser.number)
        return made

    def _fork(self, leaders: Sequence[Trial], loser: Trial, end: int) -> Trial:
        with borrowed(derive(self._seed, "mutate", end, loser.number)):
            leader = random.choice(leaders)
            values: dict[str, Any] = ray_internals.mutated(leader.values, self._mutations)
        for name, domain in self._mutations.items():
            if isinstance(domain, Float):
                values[name] = float(min(max(values[name], domain.lower), domain.upper))
        assert leader.step
        number, self._count = self._count, self._count + 1
        parent = {"trial": leader.number, "step": leader.step, "evaluations": end, "replaces": loser.number}
        return Trial(number, number, values, epoch=leader.epoch, parent=parent)


def _length(trial: Trial) -> int:
    """Its evaluations, with those of the trials that it descends from."""
    return len(trial.curve) + (trial.parent["evaluations"] if trial.parent else 0)
