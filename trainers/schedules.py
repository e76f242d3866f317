"""Learning-rate schedules in any unit of duration, for `build_schedule` to return.

A schedule gives a factor of the optimizer's rate. Each part starts at the factor where the one before ended, and
the first at 1. A part with no length takes what the others leave of `train_for`.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.order import Order
from lockstep.trainers.durations import Duration

__all__ = ["Schedule", "constant", "cosine", "linear", "multi_step", "plateau", "polynomial", "warmup"]

Curve = Callable[[int], float]
"""The factor after so many updates."""


class _Part(NamedTuple):
    length: Duration | None
    lay_out: Callable[[float, int, int, Order], Curve]
    """From the factor before it, its first update and its length."""


class _Plateau(NamedTuple):
    factor: float
    patience: int
    threshold: float
    least: float


@dataclass(frozen=True)
class Schedule:
    """Parts, one after another."""

    parts: tuple[_Part, ...]
    scales: Sequence[float] | Mapping[str, float] | None = None
    plateau: _Plateau | None = None

    def then(self, other: Schedule) -> Schedule:
        """This schedule, and the other after it."""
        if not isinstance(other, Schedule):
            raise Refused(f".then takes one of ls.schedules, like cosine(), and got a {type(other).__name__}.")
        parts = (*self.parts, *other.parts)
        if sum(part.length is None for part in parts) > 1:
            raise Refused("Only one part of a schedule can take the rest of the run. Give the others a length.")
        return Schedule(parts, other.scales or self.scales, other.plateau or self.plateau)

    def scaled(self, scales: Sequence[float] | Mapping[str, float]) -> Schedule:
        """With a scale for each parameter group: a list in their order, or a dict by their "name"."""
        return replace(self, scales=scales)


def constant(length: str | None = None, factor: float | None = None) -> Schedule:
    """Stay at the factor reached, or at the one given."""
    return _single(length, lambda level, *_: lambda done: level if factor is None else factor)


def warmup(length: str, start: float = 0.0) -> Schedule:
    """Rise in a line from `start`, and reach 1 at its last update."""
    return _single(length, lambda _, __, steps, ___: lambda done: start + (1 - start) * min(1, (done + 1) / steps))


def linear(length: str | None = None, to: float = 0.0) -> Schedule:
    """Go in a line to a factor."""
    return polynomial(length, 1.0, to)


def polynomial(length: str | None = None, power: float = 2.0, to: float = 0.0) -> Schedule:
    """Go to a factor as a power of the part that is left."""
    return _towards(length, to, lambda fraction: (1 - fraction) ** power)


def cosine(length: str | None = None, to: float = 0.0) -> Schedule:
    """Go to a factor along half a cosine."""
    return _towards(length, to, lambda fraction: (1 + math.cos(math.pi * fraction)) / 2)


def multi_step(at: Sequence[str], factor: float = 0.1, length: str | None = None) -> Schedule:
    """Multiply by a factor at each of some points, counted from the start of the run."""
    points = [_duration(point) for point in ([at] if isinstance(at, str) else at)]

    def lay_out(level: float, first: int, steps: int, order: Order) -> Curve:
        marks = sorted(point.steps(order) - first for point in points)
        return lambda done: level * factor ** bisect_right(marks, done)

    return _single(length, lay_out)


def plateau(factor: float = 0.1, patience: int = 2, threshold: float = 1e-4, least: float = 0.0) -> Schedule:
    """Multiply by a factor, down to `least`, whenever `monitor` has not improved for more than `patience` evaluations.

    To improve, it must beat its best by the share `threshold`.
    """
    if not 0 < factor < 1:
        raise Refused(f"The factor of a plateau lies between 0 and 1, and is {factor}.")
    return replace(constant(), plateau=_Plateau(factor, patience, threshold, least))


class Following:
    """A `Schedule` that sets an optimizer's rates, with the methods of a torch scheduler."""

    def __init__(self, schedule: Schedule, optimizer: Any, order: Order, total: int) -> None:
        self._groups = lambda: optimizer.param_groups  # Loading a state replaces them.
        self.plateau = schedule.plateau
        scales = _scales(schedule.scales, optimizer.param_groups)
        self._rates = [float(group["lr"]) * s for group, s in zip(optimizer.param_groups, scales, strict=True)]
        lengths = [part.length.steps(order) if part.length else 0 for part in schedule.parts]
        rest = max(0, total - sum(lengths))
        self._firsts: list[int] = []
        self._curves: list[tuple[Curve, int]] = []
        first, level = 0, 1.0
        for part, steps in zip(schedule.parts, (length or rest for length in lengths), strict=True):
            if steps:
                curve = part.lay_out(level, first, steps, order)
                self._firsts.append(first)
                self._curves.append((curve, steps))
                first, level = first + steps, curve(steps)
        self.load_state_dict({"updates": 0, "reduction": 1.0, "best": None, "waited": 0})

    def step(self) -> None:
        self._state["updates"] += 1
        self._set_rates()

    def evaluated(self, score: float) -> None:
        """Lower is better."""
        assert self.plateau
        state, best = self._state, self._state["best"]
        if math.isfinite(score) and (best is None or score < best - abs(best) * self.plateau.threshold):
            state["best"], state["waited"] = score, 0
        elif state["waited"] < self.plateau.patience:
            state["waited"] += 1
        else:
            state["reduction"], state["waited"] = max(self.plateau.least, state["reduction"] * self.plateau.factor), 0
        self._set_rates()

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)
        self._set_rates()

    def rates(self, later: int = 0) -> list[float]:
        """Of each group after so many more updates, unless an evaluation finds a plateau."""
        updates = self._state["updates"] + later
        number = bisect_right(self._firsts, updates) - 1
        curve, steps = self._curves[number]
        factor = curve(min(steps, updates - self._firsts[number])) * self._state["reduction"]
        return [rate * factor for rate in self._rates]

    def _set_rates(self) -> None:
        for group, rate in zip(self._groups(), self.rates(), strict=True):
            group["lr"] = rate


def _duration(text: str) -> Duration:
    try:
        return Duration.parse(text, time=False)
    except ValueError as error:
        raise Refused(f"{text!r} is no duration for a schedule: {error}.") from None


def _single(length: str | None, lay_out: Callable[[float, int, int, Order], Curve]) -> Schedule:
    return Schedule((_Part(None if length is None else _duration(length), lay_out),))


def _towards(length: str | None, to: float, left: Callable[[float], float]) -> Schedule:
    return _single(length, lambda level, _, steps, __: lambda done: to + (level - to) * left(done / steps))


def _scales(given: Sequence[float] | Mapping[str, float] | None, groups: list[dict[str, Any]]) -> Sequence[float]:
    if isinstance(given, Mapping):
        names = [str(group["name"]) for group in groups if "name" in group]
        for name in given.keys() - names:
            known = suggest(str(name), names) if names else 'Give each group a "name", or give a list.'
            raise Refused(f"The schedule scales {name!r}, and no parameter group has that name. {known}")
        return [given.get(group.get("name", ""), 1.0) for group in groups]
    if given is not None and len(given) != len(groups):
        raise Refused(f"The schedule has {len(given)} scales, and the optimizer {len(groups)} parameter groups.")
    return given or [1.0] * len(groups)
