"""Which checkpoint is best, and which stay. Pure decisions."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

Metrics = Mapping[str, float]
"""One evaluation: the metrics of "val" by name, and those of other sets as "set/name"."""


def metric_key(split: str, name: str) -> str:
    """The key of a metric in `Metrics`."""
    return name if split == "val" else f"{split}/{name}"


@dataclass(frozen=True)
class Monitor:
    """The metric that decides which checkpoint is best: "[set/]name:min" or "[set/]name:max"."""

    split: str
    name: str
    sign: int

    @classmethod
    def parse(cls, text: str) -> Monitor:
        match = re.fullmatch(r"(?:([^/]+)/)?(.+):(min|max)", text)
        if not match:
            raise ValueError("write the metric and its direction, like 'loss:min' or 'test/accuracy:max'")
        return cls(match[1] or "val", match[2], 1 if match[3] == "min" else -1)

    @property
    def key(self) -> str:
        return metric_key(self.split, self.name)

    def score(self, metrics: Metrics) -> float | None:
        """Lower is better. A missing or non-finite value has no score."""
        value = metrics.get(self.key, math.nan)
        return self.sign * value if math.isfinite(value) else None


def ranked(evaluations: Mapping[int, Metrics], monitor: str | None) -> list[int]:
    """The steps that have a score, best first. A tie goes to the lower loss, then to the earlier step."""
    if monitor is None:
        return []
    watched = Monitor.parse(monitor)
    loss = Monitor(watched.split, "loss", 1)
    keys = [
        (score, math.inf if (tie := loss.score(metrics)) is None else tie, step)
        for step, metrics in evaluations.items()
        if (score := watched.score(metrics)) is not None
    ]
    return [step for *_, step in sorted(keys)]


def kept(evaluations: Mapping[int, Metrics], monitor: str | None, keep: int) -> set[int]:
    """The steps whose checkpoints stay: the latest, and the best `keep` (the last, where none has a score)."""
    newest = sorted(evaluations, reverse=True)
    return {*newest[:1], *(ranked(evaluations, monitor) or newest)[:keep]}
