"""Sets the random generators that user code may draw from."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lockstep.datasets import ahead

CPU = torch.device("cpu")


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed Python's, NumPy's and torch's global generators. Cheap enough for every micro-batch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def borrowed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators, and give the caller's own streams back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            seed_all(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class SeededRows:
    """Calls a function on each row with the generators seeded for that row.

    Seeding Python's and NumPy's takes longer than many functions do, so each is seeded only once it has been
    seen to move, and the rows that moved it are then done again.
    """

    def __init__(self) -> None:
        self._python = self._numpy = False

    def map(self, function: Callable[[Any], Any], rows: Callable[[], Sequence[Any]], seeds: list[int]) -> list[Any]:
        """`rows` makes them afresh, since the function may change them."""
        entropy = vars(np.random.bit_generator)["randbits"]
        # A generator made with no seed, as by np.random.default_rng(), then takes one from Python's.
        vars(np.random.bit_generator)["randbits"] = random.getrandbits
        token = ahead.is_running.set(True)
        try:
            while True:
                before, results = self._states(), []
                for row, seed in zip(rows(), seeds, strict=True):
                    torch.default_generator.manual_seed(seed)
                    if self._python:
                        random.seed(seed)
                    if self._numpy:
                        np.random.seed(seed >> 32)  # torch uses the low half, and the same algorithm.
                    results.append(function(row))
                    if len(results) in (1, len(seeds)) and self._woke(before):
                        break
                else:
                    return results
        finally:
            vars(np.random.bit_generator)["randbits"] = entropy
            ahead.is_running.reset(token)

    def _states(self) -> tuple[Any, Any]:
        numpy: Any = self._numpy or np.random.get_state()
        return self._python or random.getstate(), self._numpy or (numpy[1].tobytes(), *numpy[2:])

    def _woke(self, before: tuple[Any, Any]) -> bool:
        python, numpy = (then != now for then, now in zip(before, self._states(), strict=True))
        self._python |= python
        self._numpy |= numpy
        return python or numpy
