"""What the loop tells the process that owns the run directory.

Workers write nothing but their inbox, and that only if they can see it. So a run needs no shared
disk, and a worker that outlives its run cannot write into the next.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from lockstep.trainers.ranking import Metrics
from lockstep.trainers.standing import Standing


@dataclass(frozen=True)
class Started:
    """The model is built and any checkpoint is restored."""

    pads: dict[str, float | None]
    """The columns that are padded, which only reading the data may show."""
    micro_batch: int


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
    is_evaluation: bool = False


@dataclass(frozen=True)
class Measured:
    """Values for the usage, which unlike the history depend on the machines."""

    step: int
    epoch: float
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class Profiled:
    """A trace from torch's profiler."""

    name: str
    data: bytes


@dataclass(frozen=True)
class Shown:
    """A picture, a sound or a text for TensorBoard."""

    step: int
    name: str
    suffix: str
    data: bytes


@dataclass(frozen=True)
class Delivered:
    """A file that a worker has written into its inbox."""

    path: str
    size: int
    crc32: int


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint to write."""

    standing: Standing
    metrics: Metrics
    files: Mapping[str, np.ndarray | Delivered]
    """The bytes of each, in a form that Ray passes on without copying."""
    rank: int = 0
    ranks: int = 1
    """How many ranks send one for this checkpoint, each with its own files."""


@dataclass(frozen=True)
class Predicted:
    """The predictions of consecutive rows, to write."""

    rank: int
    first_row: int
    table: pa.Table


@dataclass(frozen=True)
class Turn:
    """In a sweep, the events that follow are this trial's."""

    trial: int


@dataclass(frozen=True)
class Asked:
    """These trials wait to hear which of them go on."""

    trials: list[int]
    seconds: float
    """What it took to set them up, and so how long a wait is cheaper than a pause."""


@dataclass(frozen=True)
class Left:
    """The trial whose turn it is has taken its last step on this worker."""

    result: Any


Event = Started | Advanced | Logged | Measured | Profiled | Shown | Snapshot | Predicted | Turn | Asked | Left


class Link(Protocol):
    """A worker's way to the run directory. In training only rank 0 sends, but for shards."""

    def send(self, event: Event) -> None:
        """Hand over an event, in order and without waiting."""

    def wait_until_saved(self) -> None:
        """Wait for this rank's last snapshot or predictions to be written, so that only one is in memory at a time."""

    def stop_requested(self) -> bool:
        """Cheap enough to ask at every step."""

    def answer(self) -> list[int]:
        """Wait for the answer to `Asked`. Every rank gets it."""
