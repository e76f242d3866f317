"""Advances a schedule, and remembers enough of its past to lay another schedule over it."""

import math
import struct
import zlib
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep.datasets.errors import Refused
from lockstep.trainers import declarations
from lockstep.trainers.ranking import Metrics, Monitor
from lockstep.trainers.schedules import Following, Schedule
from lockstep.trainers.trainer import Trainer


def rates(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group.get("lr") or 0) for group in groups]


class Pacer:
    """Does nothing if the Trainer builds no schedule."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer, phase: str | None) -> None:
        self._optimizer = optimizer
        takes_phase = phase is not None and len(declarations.signature(trainer.build_schedule).parameters) > 1
        schedule = trainer.build_schedule(optimizer, *[phase] * takes_phase)
        if isinstance(schedule, Schedule):
            schedule = Following(schedule, optimizer, trainer.progress.order, trainer.progress.total_steps)
        if schedule is not None and not hasattr(schedule, "step"):
            raise Refused(
                f"build_schedule returned a {type(schedule).__name__}. Return one of ls.schedules, or torch's."
            )
        self.schedule = schedule
        self._is_torch_plateau = isinstance(schedule, ReduceLROnPlateau)
        self.needs_monitor = self._is_torch_plateau or bool(isinstance(schedule, Following) and schedule.plateau)
        self._monitor = Monitor.parse(trainer.monitor) if trainer.monitor else None
        if self._is_torch_plateau and trainer.monitor and not trainer.monitor.endswith(schedule.mode):
            raise Refused(f"ReduceLROnPlateau has mode={schedule.mode!r}, and is fed monitor={trainer.monitor!r}.")
        self._rates: list[float] = []
        self._checksum = 0
        self._steps = 0
        self._skipped: list[int] = []
        self._fed: list[tuple[int, float]] = []

    @property
    def last_lr(self) -> float:
        """The learning rate of the first parameter group in the last update."""
        return (self._rates or rates(self._optimizer.param_groups))[0]

    def advance(self, updated: bool) -> None:
        if self.schedule is None:
            return
        if updated:
            self._rates = rates(self._optimizer.param_groups)
            self._checksum = zlib.crc32(struct.pack(f"<{len(self._rates)}f", *self._rates), self._checksum)
            if not self._is_torch_plateau:
                self.schedule.step()
        else:
            self._skipped.append(self._steps)
        self._steps += 1

    def evaluated(self, metrics: Metrics) -> None:
        if self.needs_monitor and self._monitor:
            self._feed(metrics.get(self._monitor.key, math.nan))

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "scheduled_steps": self._steps,
            "skipped_steps": self._skipped,
            "rates": self._rates,
            "rates_checksum": self._checksum,
            "fed": self._fed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])
        self._steps, self._skipped, self._fed = state["scheduled_steps"], state["skipped_steps"], state.get("fed", [])
        self._rates, self._checksum = state["rates"], state["rates_checksum"]

    def replay(self, state: dict[str, Any], steps: int, set_step: Callable[[int], None]) -> bool:
        """Run the schedule through a saved past, as far as `steps`. Says whether it gave the same rates."""
        if self.schedule is None:
            return True
        self._optimizer.step()  # With no gradients it changes nothing, and the scheduler does not warn.
        skipped, fed = set(state["skipped_steps"]), list(state.get("fed", ()) if self.needs_monitor else ())
        for step in range(steps + 1):
            while fed and (fed[0][0] <= step or step == steps):
                self._feed(fed.pop(0)[1])
            if step < steps:
                set_step(step + 1)
                self.advance(step not in skipped)
        return bool(self._checksum == state["rates_checksum"])

    def _feed(self, value: float) -> None:
        assert self._monitor
        self._fed.append((self._steps, value))
        if self._is_torch_plateau:
            self.schedule.step(value)
        else:
            self.schedule.evaluated(self._monitor.sign * value)
