"""Where a start's time goes, how fast it is, and how much memory it takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from lockstep.trainers.group import Group


class Meter:
    """By the host's clock, so that it never waits for a GPU. Compute is the time that nothing else claims."""

    def __init__(self, group: Group, samples: int) -> None:
        self._group, self._samples = group, samples
        self._begin()

    @property
    def seconds(self) -> float:
        """Since the last reading."""
        return time.perf_counter() - self._began

    def add(self, kind: str, seconds: float) -> None:
        self._spent[kind] += seconds

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        """With whatever passes between the workers meanwhile."""
        began, talked = time.perf_counter(), self._group.seconds
        yield
        self.add(kind, time.perf_counter() - began)
        self._talked += self._group.seconds - talked

    def read(self, samples: int) -> dict[str, float]:
        """Since the last reading."""
        seconds, device = self.seconds, self._group.device
        spent = {**self._spent, "communication": self._group.seconds - self._talked}
        spent["compute"] = max(0.0, seconds - sum(spent.values()))
        on_card = device.type == "cuda"
        values = {
            **({"samples_per_second": (samples - self._samples) / seconds} if samples > self._samples else {}),
            "memory_bytes": torch.cuda.max_memory_allocated(device) if on_card else psutil.Process().memory_info().rss,
            **{f"{kind}_seconds": value for kind, value in spent.items()},
        }
        self._samples = samples
        self._begin()
        return values

    def _begin(self) -> None:
        self._began, self._talked = time.perf_counter(), self._group.seconds
        self._spent = dict.fromkeys(("data", "evaluation", "saving"), 0.0)
