"""Sets the random generators that user code may draw from."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lockstep.datasets import ahead

CPU = torch.device("cpu")

_seed: ContextVar[int] = ContextVar("seed", default=0)
_seed_reads: ContextVar[int] = ContextVar("seed_reads", default=0)


def borrowed_seed() -> int:
    """That of the innermost `borrowed`."""
    _seed_reads.set(_seed_reads.get() + 1)
    return _seed.get()


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed Python's, NumPy's and torch's global generators. Cheap enough for every micro-batch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device) -> None:
    """A CUDA graph holds no seed: each replay takes the one that was set before it."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.default_generators[device.index].manual_seed(seed)


def states() -> tuple[Any, ...]:
    """What differs after any draw from one of the generators, or any use of their seed."""
    return random.getstate(), pickle.dumps(np.random.get_state()), torch_state(), _seed_reads.get()


def torch_state(device: torch.device = CPU) -> bytes:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    return generator.get_state().numpy().tobytes()


@contextmanager
def borrowed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators, and give the caller's own streams back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    token = _seed.set(seed)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            seed_all(seed, device)
            yield
    finally:
        _seed.reset(token)
        random.setstate(python)
        np.random.set_state(numpy)


class SeededRows:
    """Calls a function on each row with the generators seeded for that row.

    Seeding takes longer than many functions do, so after the first row only the generators that it used are
    seeded. If later rows move another, they are done again with that one seeded too.
    """

    def __init__(self) -> None:
        self._used: list[str] | None = None

    def map(self, function: Callable[[Any], Any], rows: Callable[[], Sequence[Any]], seeds: list[int]) -> list[Any]:
        """`rows` makes them afresh, since the function may change them."""
        entropy = vars(np.random.bit_generator)["randbits"]
        # A generator made with no seed, as by np.random.default_rng(), then takes one from Python's.
        vars(np.random.bit_generator)["randbits"] = random.getrandbits
        token = ahead.is_running.set(True)
        try:
            while True:
                given, results = rows(), []
                if self._used is None:
                    unmoved = _mark(_GENERATORS, seeds[0])
                    results.append(function(given[0]))
                    self._used = _moved(unmoved)
                unmoved = _mark(_GENERATORS.keys() - self._used, 0)
                seeders = [_GENERATORS[name][0] for name in self._used]
                if not seeders:
                    results += map(function, given[len(results) :])
                for row, seed in zip(given[len(results) :], seeds[len(results) :], strict=True):
                    for seeder in seeders:
                        seeder(seed)
                    results.append(function(row))
                if not (moved := _moved(unmoved)):
                    return results
                self._used += moved
        finally:
            vars(np.random.bit_generator)["randbits"] = entropy
            ahead.is_running.reset(token)


# How to seed each, and how to draw from it. torch uses a seed's low half, and the same algorithm as NumPy.
_GENERATORS: dict[str, tuple[Callable[[int], Any], Callable[[], float]]] = {
    "python": (random.seed, random.random),
    "numpy": (lambda seed: np.random.seed(seed >> 32), np.random.random_sample),
    "torch": (torch.default_generator.manual_seed, lambda: torch.rand((), dtype=torch.float64, device=CPU).item()),
}


def _mark(names: Iterable[str], seed: int) -> dict[str, float]:
    """Seed generators, and say what each would draw next. That is sooner done than a copy of their states."""
    marks = {name: _first_draw(name, seed) for name in names}
    for name in marks:
        _GENERATORS[name][0](seed)
    return marks


@lru_cache(maxsize=8)
def _first_draw(name: str, seed: int) -> float:
    seeder, draw = _GENERATORS[name]
    seeder(seed)
    return draw()


def _moved(marks: dict[str, float]) -> list[str]:
    return [name for name, mark in marks.items() if _GENERATORS[name][1]() != mark]
