"""`profile=`: a trace of some steps, from torch's profiler."""

import gzip
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from lockstep.trainers.events import Link, Profiled


class Profiler(ExitStack):
    """Closing it sends what was traced so far."""

    def __init__(self, steps: tuple[int, int] | None, link: Link) -> None:
        super().__init__()
        self._wanted, self._link = range(steps[0], steps[1] + 1) if steps else range(0), link
        self._traced: list[int] = []

    def step(self, step: int) -> AbstractContextManager[Any]:
        """The context of a step, and of whatever is due after it."""
        if step not in self._wanted:
            if self._traced:
                self.close()
            return nullcontext()
        if not self._traced:
            self.enter_context(self._tracing())
        self._traced.append(step)
        return torch.profiler.record_function(f"step {step}")

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
            yield
        name, self._traced = f"steps-{self._traced[0]}-{self._traced[-1]}.pt.trace.json.gz", []
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            profile.export_chrome_trace(path := f"{scratch}/trace.json")
            self._link.send(Profiled(name, gzip.compress(Path(path).read_bytes(), 1)))
