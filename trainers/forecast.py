"""The coming learning rates, kept on the card.

A skipped update does not advance the schedule. Only the card knows of a skip at once, so it picks the rate.
"""

import torch
from torch import Tensor

from lockstep.trainers.schedules import Following

MOST_STEPS_AHEAD = 256
"""That the host may queue before it reads what they came to."""
_ROWS = 4 * MOST_STEPS_AHEAD


class Forecast:
    """Its tensors never move, so that a CUDA graph can read them."""

    def __init__(self, schedule: Following, device: torch.device) -> None:
        self._schedule = schedule
        # The fused kernels take a rate on the card only as float32.
        self._table = torch.empty(_ROWS, len(schedule.rates()), dtype=torch.float32, device=device)
        self._row = torch.zeros(1, dtype=torch.int64, device=device)
        self.renew()

    def rates(self) -> tuple[Tensor, ...]:
        """Of each parameter group, for the next update."""
        return self._table.index_select(0, self._row)[0].unbind()

    def count(self, updated: Tensor) -> None:
        self._row += updated

    def catch_up(self, updates: int) -> None:
        """The schedule has now been advanced by these too, which are all that were made."""
        self._used += updates
        if self._used + MOST_STEPS_AHEAD >= _ROWS:
            self.renew()

    def renew(self) -> None:
        """From the schedule, which must have caught up."""
        rates = [self._schedule.rates(later) for later in range(_ROWS)]
        self._table.copy_(torch.tensor(rates, dtype=torch.float32, device="cpu"))
        self._row.zero_()
        self._used = 0
