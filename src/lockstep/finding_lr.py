"""`ls.find_lr`: tries learning rates from low to high in one short run."""

import copy
import math
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ExponentialLR

from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.fitting import start
from lockstep.trainers import history
from lockstep.trainers.learner import Diverged
from lockstep.trainers.options import Options
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer


@dataclass(frozen=True)
class RateCurve:
    """The smoothed training loss at each rate, up to where it blew up."""

    rates: list[float]
    losses: list[float]

    @property
    def suggestion(self) -> float:
        """A tenth of the rate with the lowest loss, since by then the rate has long been too high."""
        return float(f"{self.rates[int(np.argmin(self.losses))] / 10:.2g}")

    def __str__(self) -> str:
        low, high = min(self.losses), max(self.losses)
        shown = np.unique(np.linspace(0, len(self.rates) - 1, 20).round().astype(int))
        bars = ["#" * (1 + round(39 * (self.losses[i] - low) / (high - low or 1))) for i in shown]
        lines = [f"{self.rates[i]:>9.2e}  {self.losses[i]:>9.4g}  {bar}" for i, bar in zip(shown, bars, strict=True)]
        return "\n".join([f"{'lr':>9}  {'loss':>9}", *lines, f"Try lr={self.suggestion:g}"])


def find_lr(trainer: Trainer, *, low: float = 1e-6, high: float = 10.0, steps: int = 100, **options: Any) -> RateCurve:
    """Raise the rate of the first parameter group from `low` to `high`, and the others' in proportion."""
    if not (0 < low < high < math.inf and steps >= 10):
        raise Refused(
            f"low={low}, high={high} and steps={steps} are not valid. They need 0 < low < high, and 10 steps."
        )
    if not isinstance(trainer, Trainer):
        raise Refused(f"Expected an instance of a Trainer, like MyTrainer(), and got {trainer!r:.80}.")
    growth = (high / low) ** (1 / (steps - 1))
    checked = Options(**options | {"dir": None, "log_every": "1step", "keep_every": None})
    if checked.fork:
        raise Refused("find_lr makes a new run. To start it from a checkpoint's weights, give init_from, not fork.")
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch, Launcher(checked) as launcher:
        with suppress(Diverged):
            start(_rising(trainer, low, growth, steps), checked, launcher, None, Folder.at(scratch))
        rows = history.as_rows(history.read(Folder.at(scratch)))
    rates = {row.step: row.value for row in reversed(rows) if row.name.rpartition("_")[2] == "lr"}
    logged = [(rates[row.step], row.value) for row in rows if (row.split, row.name) == ("train", "loss")]
    if len(logged) < 5:
        raise RunFailed(f"The loss was finite in only {len(logged)} steps. Lower low=, or look for NaN in the data.")
    return _curve(*map(list, zip(*logged, strict=True)))


def _rising(trainer: Trainer, low: float, growth: float, steps: int) -> Trainer:
    def build_schedule(self: Trainer, optimizer: Any) -> Any:
        first = optimizer.param_groups[0]["lr"]
        for group in optimizer.param_groups:
            group["lr"] = low * (group["lr"] / first if first else 1)
        return ExponentialLR(optimizer, growth)

    def build_data(self: Trainer) -> Any:
        data = cls.build_data(self)
        return {"train": data["train"]} if "train" in data else data

    cls = type(trainer)
    methods = {"build_schedule": build_schedule, "build_data": build_data, "build_hooks": Trainer.build_hooks}
    rising = copy.copy(trainer)
    rising.__class__ = type(cls.__name__, (cls,), {"__module__": cls.__module__, **methods})
    length = f"{steps}step"
    vars(rising).update(train_for=length, eval_every=length, first_eval=None, monitor=None, patience=None, rollbacks=0)
    return rising


def _curve(rates: list[float], losses: list[float]) -> RateCurve:
    # A mean over neighbours on both sides, since a running mean would lag behind the rate.
    reach = max(1, len(losses) // 40)
    smooth = [float(np.mean(losses[max(0, i - reach) : i + reach + 1])) for i in range(len(losses))]
    best = int(np.argmin(smooth))
    ceiling = smooth[0] + max(abs(smooth[0]), smooth[0] - smooth[best])
    end = next((i for i in range(best, len(smooth)) if smooth[i] > ceiling), len(smooth))
    return RateCurve(rates[:end], smooth[:end])
