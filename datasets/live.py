"""The user's functions that run whenever a batch is made."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from lockstep.datasets import batches
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.generators import SeededRows
from lockstep.datasets.resident import Resident, as_block
from lockstep.datasets.rows import PART, copied, is_reused, restore_shape, rows_of
from lockstep.datasets.seeds import derive

RowFunction = Callable[[Any], Any]

INDEX = "lockstep.index"

_TASK_SECONDS, _TASK_BYTES = 0.02, 4 << 20


@dataclass(frozen=True)
class Live:
    """What each row goes through in training, and in evaluation, and how rows become a batch."""

    training: tuple[RowFunction, ...] = ()
    evaluation: tuple[RowFunction, ...] = ()
    collate: Callable[[list[Any]], Any] | None = None
    pads: batches.Pads = field(default_factory=dict)
    any_case: bool = False
    """Whether a column is found by its name in any letter case."""

    def functions(self, split: str) -> tuple[RowFunction, ...]:
        return self.training if split == "train" else self.evaluation


class Task(NamedTuple):
    """The rows of some micro-batches."""

    block: Block | None
    """None if the `Work` has all rows."""
    draws: np.ndarray
    epoch: int
    sizes: list[int]


class Made(NamedTuple):
    """What a task came to."""

    batches: list[tuple[Any, str | None]]
    """Each with what shows that it is padded."""
    load: float
    """Its time or its size, whichever is more, over what a task should have."""


class Work:
    """Makes the batches of a task, in whichever process."""

    def __init__(self, live: Live, pads: batches.Pads, split: str, seed: int, resident: Resident | None) -> None:
        self._resident = resident
        functions = live.functions(split)
        self._by_index = bool(functions) and isinstance(functions[0], Item)
        self._function: RowFunction = functions[0] if self._by_index and len(functions) == 1 else Chain(functions)
        self._collate, self._pads, self._any_case = live.collate, pads, live.any_case
        self._purpose, self._seed = f"rows of {split}", seed
        self._asked = list(live.pads) if split == "train" else []
        self._copies = False
        self._rows, self._batches = SeededRows(), SeededRows()

    def __call__(self, task: Task) -> Made:
        if not task.sizes:
            return Made([], 1.0)
        began = time.perf_counter()
        seeds = row_seeds(self._seed, self._purpose, task.epoch, task.draws)
        spans = list(pairwise(accumulate(task.sizes, initial=0)))

        def stored() -> list[Any]:
            block = as_block(self._resident.take(task.draws % self._resident.rows)) if self._resident else task.block
            assert block
            return block[INDEX].tolist() if self._by_index else rows_of(block, self._any_case, not self._resident)

        def groups() -> list[list[Any]]:
            rows = self._rows.map(self._function, stored, seeds)
            if len(rows) > 1 and not self._copies and is_reused(rows[0], rows[1]):
                self._function, self._copies = Chain((self._function, copied)), True
                return groups()
            return [rows[start:stop] for start, stop in spans]

        if self._collate:
            made = self._batches.map(self._collate, groups, [derive(seeds[start], "collate") for start, _ in spans])
        else:
            made = [batches.collate(group, self._pads) for group in groups()]
        for name in self._asked if isinstance(made[0], Mapping) and not self._collate else ():
            if name not in made[0]:
                raise Refused(f".pad names {name!r}, which the rows lack. {suggest(name, made[0])}")
        load = max((time.perf_counter() - began) / _TASK_SECONDS, _size(made[0]) * len(made) / _TASK_BYTES)
        return Made([(b, batches.own_padding([b]) or batches.our_padding(b, self._pads)) for b in made], load)


def _size(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)


def row_seeds(seed: int, purpose: str, epoch: int, rows: np.ndarray) -> list[int]:
    """A seed for each row, by SplitMix64. Stored runs resume on these numbers."""
    z = np.uint64(derive(seed, purpose, epoch)) + rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> np.uint64(31))).tolist()


@dataclass(frozen=True)
class Chain:
    """Functions of a row, one after another."""

    functions: tuple[RowFunction, ...]

    def __call__(self, row: Any) -> Any:
        for function in self.functions:
            row = copied(function(row)) if isinstance(function, Item) else function(row)
            if row is None:
                raise Refused(f"{getattr(function, '__name__', function)} returned None. Return the row.")
        return row


@dataclass(frozen=True)
class Item:
    """Loads a row of a torch Dataset."""

    dataset: Any

    def __call__(self, row: Any) -> Any:
        return self.dataset[row if type(row) is int else int(row[INDEX])]


@dataclass(frozen=True)
class ByPart:
    """Gives a row of a mix to the functions of the data set that it came from."""

    chains: tuple[Chain, ...]

    def __call__(self, row: dict[str, Any]) -> Any:
        chain = self.chains[row.pop(PART)]
        return chain(restore_shape(row))
