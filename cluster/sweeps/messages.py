"""What the dispatcher and a lane say to each other."""

from dataclasses import dataclass
from typing import Any

from lockstep.trainers.sweeps.ledger import Trial
from lockstep.trainers.sweeps.pack import Unpackable
from lockstep.trainers.sweeps.trials import Failure


@dataclass(frozen=True)
class Assignment:
    trials: list[Trial]
    stock: int


Standing = dict[str, Any]
"""The entries of a `Trial` that its run decides."""


@dataclass(frozen=True)
class Question:
    """Is answered with the list of the trials that go on."""

    trials: dict[int, Standing]
    seconds: float


@dataclass(frozen=True)
class Released:
    """The trial's directory is free again."""

    trial: int
    standing: Standing
    is_finished: bool = False
    failure: Failure | None = None


@dataclass(frozen=True)
class Said:
    line: str


@dataclass(frozen=True)
class Free:
    """The assignment is over."""

    trouble: Unpackable | Exception | None = None
    """What is no single trial's fault."""
    is_spoilt: bool = False
    """An error may have left something behind in the process."""
