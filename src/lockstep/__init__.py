"""PyTorch training on Ray, with the same result on any number of workers and after any crash."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.command_line import main
    from lockstep.datasets.data import Data
    from lockstep.datasets.errors import LockstepError, Refused, RunFailed
    from lockstep.datasets.mixing import mix
    from lockstep.datasets.reading import data, read
    from lockstep.fitting import fit
    from lockstep.trainers.checkpoints import Checkpoint
    from lockstep.trainers.means import Mean
    from lockstep.trainers.preparation import batch, batches
    from lockstep.trainers.run import Run
    from lockstep.trainers.trainer import Trainer

# Loaded on first use, since every Ray process pays for what `import lockstep` pulls in.
_HOMES = {
    "Checkpoint": "trainers.checkpoints",
    "Data": "datasets.data",
    "LockstepError": "datasets.errors",
    "Mean": "trainers.means",
    "Refused": "datasets.errors",
    "Run": "trainers.run",
    "RunFailed": "datasets.errors",
    "Trainer": "trainers.trainer",
    "batch": "trainers.preparation",
    "batches": "trainers.preparation",
    "data": "datasets.reading",
    "fit": "fitting",
    "main": "command_line",
    "mix": "datasets.mixing",
    "read": "datasets.reading",
}

__all__ = [
    "Checkpoint",
    "Data",
    "LockstepError",
    "Mean",
    "Refused",
    "Run",
    "RunFailed",
    "Trainer",
    "batch",
    "batches",
    "data",
    "fit",
    "main",
    "mix",
    "read",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"lockstep.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
