"""Lengths and cadences, which always carry their unit."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator

from lockstep.datasets.order import Order

_WORK = {"ep": "ep", "epoch": "ep", "step": "step", "sample": "sample"}
_SECONDS = {"s": 1, "sec": 1, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Duration:
    """An amount of training ("10ep", "500step", "1e6sample") or of wall time ("10min")."""

    amount: Fraction
    unit: str

    @classmethod
    def parse(cls, text: Any, *, work: bool = True, time: bool = True, zero: bool = False) -> Duration:
        units = (_WORK if work else {}) | ({unit: unit for unit in _SECONDS} if time else {})
        match = re.fullmatch(r"\s*(\d*\.?\d+(?:e\d\d?)?)\s*([a-z]+?)s?\s*", str(text).lower().replace("_", ""))
        if not match or match[2] not in units:
            examples = ["'10ep'", "'500step'", "'64000sample'"] * work + ["'30s'", "'10min'", "'2h'"] * time
            raise ValueError(f"write a number and its unit, like {', '.join(examples)}")
        duration = cls(Fraction(match[1]), units[match[2]])
        if not duration.amount and not zero:
            raise ValueError("it must be more than zero")
        if duration.unit in ("step", "sample") and duration.amount.denominator != 1:
            raise ValueError(f"the number of {duration.unit}s must be whole")
        return duration

    @property
    def seconds(self) -> float:
        """The wall time, which for an amount of training never elapses."""
        return float(self.amount * _SECONDS[self.unit]) if self.unit in _SECONDS else math.inf

    def steps(self, order: Order) -> int:
        """The fewest steps that cover this much training."""
        return self.next_after(0, order) if self.amount else 0

    def next_after(self, step: int, order: Order) -> int:
        """The first step after `step` at which this cadence is due. For wall time, none that a run reaches."""
        if self.unit in _SECONDS:
            return 2**63
        if self.unit == "step":
            return (step // int(self.amount) + 1) * int(self.amount)
        period = self.amount * (order.epoch_rows if self.unit == "ep" else 1)
        return order.steps_for(math.ceil((order.samples_after(step) // period + 1) * period))


def _written(*, work: bool, time: bool, zero: bool = False) -> BeforeValidator:
    def check(text: Any) -> Any:
        Duration.parse(text, work=work, time=time, zero=zero)
        return text

    return BeforeValidator(check)


Work = Annotated[str, _written(work=True, time=False)]
Point = Annotated[str, _written(work=True, time=False, zero=True)]
WallTime = Annotated[str, _written(work=False, time=True)]
WorkOrWallTime = Annotated[str, _written(work=True, time=True)]
