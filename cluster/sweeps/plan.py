"""What the dispatcher and all lanes of a sweep work from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.cluster.sweeps.space import Space
from lockstep.cluster.sweeps.stock import Stock
from lockstep.trainers.options import Options
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.ledger import SweepRecord

SAVE_AND_STOP, ABORT = 1, 2


@dataclass(frozen=True)
class Plan:
    folder: Folder
    record: SweepRecord
    space: Space
    options: Options
    stocks: Mapping[int, Stock]
    order: Any
    """One shared byte: 0, `SAVE_AND_STOP` or `ABORT`."""
