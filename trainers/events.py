"""What the loop tells the process that owns the run directory.

Workers never write the directory themselves. So it needs no shared disk, and a worker that
outlives its run cannot write into the next.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lockstep.trainers.ranking import Metrics
from lockstep.trainers.standing import Standing


@dataclass(frozen=True)
class Started:
    """The model is built and any checkpoint is restored."""

    step: int


@dataclass(frozen=True)
class Advanced:
    """For the display, a few times a second."""

    step: int
    samples: int
    loss: float
    skipped: int
    clock: float
    waited: float
    """Seconds since the start that went to waiting for data."""


@dataclass(frozen=True)
class Logged:
    """Values for the history."""

    step: int
    epoch: float
    time: float
    splits: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint to write."""

    standing: Standing
    metrics: Metrics
    files: dict[str, np.ndarray]
    """The bytes of each, in a form that Ray passes on without copying."""


Event = Started | Advanced | Logged | Snapshot


class Link(Protocol):
    """The loop's way to the run directory. Only rank 0 sends."""

    def send(self, event: Event) -> None:
        """Hand over an event, in order and without waiting."""

    def wait_until_saved(self) -> None:
        """Wait for the last snapshot to be written, so that only one is in memory at a time."""

    def stop_requested(self) -> bool:
        """Cheap enough to ask at every step."""
