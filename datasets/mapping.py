"""Runs a user's function once over all rows, and caches what it gives."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lockstep.datasets import columns, identity, rows, scanning, spreading
from lockstep.datasets.arrays import Arrays
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.generators import SeededRows, seed_all
from lockstep.datasets.live import row_seeds
from lockstep.datasets.source import Source
from lockstep.datasets.spool import spooled

_MOST_TASK_ROWS = 1024
_TASK_BYTES = 4 << 20
_LEAST_TASKS = 256
KEEP = "keep"

BlockFunction = Callable[[Block, int], Block]
"""Takes rows, and the number of the first."""


@dataclass
class OfRows:
    """A function of one row."""

    function: Callable[[Any], Any]
    any_case: bool
    needs_dict: bool = True
    seeded: SeededRows = field(default_factory=SeededRows)

    def __call__(self, block: Block, first: int) -> Block:
        seeds = row_seeds(0, "map", 0, first + np.arange(columns.count_rows(block)))
        made = self.seeded.map(
            lambda row: rows.copied(self.function(row)), lambda: rows.rows_of(block, self.any_case), seeds
        )
        for row in made:
            if not isinstance(row, Mapping | tuple) and self.needs_dict:
                raise Refused(f"A function given to .map returned a {type(row).__name__}. Return the row, as a dict.")
        return rows.block_of(made)


@dataclass(frozen=True)
class OfBatches:
    """A function of a dict of columns, which may give any number of rows."""

    function: Callable[[Any], Any]
    any_case: bool

    def __call__(self, block: Block, first: int) -> Block:
        batch = {
            n: torch.from_numpy(c.copy()) if isinstance(c, np.ndarray) else rows.values_of(c) for n, c in block.items()
        }
        seed_all(first)
        made = rows.copied(self.function(rows.AnyCase(batch) if self.any_case else batch))
        if not isinstance(made, Mapping) or not made:
            raise Refused(f"A function given to .map returned a {type(made).__name__}. Return a dict of columns.")
        source = Arrays.of(made, "what .map returned", {})
        scanning.check_faults(source)
        return next(source.read(np.arange(source.rows))) if source.rows else {}


@dataclass(frozen=True)
class Keeps:
    """A filter's verdict on a row."""

    predicate: Callable[[Any], Any]

    def __call__(self, row: Any) -> dict[str, bool]:
        verdict = self.predicate(row)
        if verdict is None:
            raise Refused("A function given to .filter returned None. Return True to keep the row, or False.")
        return {KEEP: bool(verdict)}


def as_it_is(block: Block, first: int) -> Block:
    return block


def mapped(source: Source, function: BlockFunction, cache: str = "disk", task_rows: int | None = None) -> Source:
    """`cache` is "disk", "memory", or "once" for a disk cache that no later start uses."""
    scanning.check_faults(source)

    def produce(_: Any) -> Iterator[Block]:
        return filter(None, _run(source, function, task_rows))

    if cache == "memory":
        result: Source = Arrays(columns.join(list(produce(None)) or [{}]))
    else:
        digest = identity.digest((function, task_rows, str(torch.get_default_dtype()))) if cache == "disk" else None
        result = spooled(digest and f"map {source.key()} {digest}", produce)
    result.repeatable = source.repeatable and cache != "once"
    return result


@dataclass(frozen=True)
class _Task:
    function: BlockFunction
    source: Source | None

    def __call__(self, task: tuple[Block | range, int]) -> Block:
        block, first = task
        if isinstance(block, range):
            assert self.source
            block = columns.join(list(self.source.read_piece(block)))
        return self.function(block, first)


def _run(source: Source, function: BlockFunction, task_rows: int | None) -> Iterator[Block]:
    fitting = min(_MOST_TASK_ROWS, _TASK_BYTES // source.row_bytes, source.rows // _LEAST_TASKS)
    size = task_rows or max(1, fitting)
    starts = range(0, source.rows, size)
    processes = spreading.current()
    # A fork cannot use its parent's connection to an object store, nor another node this one's disk.
    if source.decodes and source.local == processes.local:
        spans = [(range(start, min(start + size, source.rows)), start) for start in starts]
        return spreading.spread(_Task(function, source), spans, processes)
    blocks = zip(columns.recut(scanning.scan(source), size), starts, strict=True)
    return spreading.spread(_Task(function, None), blocks, processes)
