"""Reads data sets through Ray Data into the object store, where the workers of a node share one copy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
import ray.data

from lockstep.cluster import nodes, ray_internals
from lockstep.datasets import arrow, scanning
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import LockstepError
from lockstep.datasets.feed import Supply
from lockstep.datasets.source import Source
from lockstep.datasets.splits import Split
from lockstep.datasets.spreading import Processes


@dataclass(frozen=True)
class Stored:
    """What the driver put in the object store for the workers."""

    blocks: dict[str, list[ray.ObjectRef]]
    """Of each data set that is not streamed."""
    sources: dict[str, ray.ObjectRef]
    """Of each one that is."""
    node: str
    """The driver's, where local files are."""


class _Piece(NamedTuple):
    source: ray.ObjectRef
    rows: np.ndarray | range
    epoch: int
    size: int


def store(
    splits: Mapping[str, Split], stop_requested: Callable[[], bool], known: Mapping[str, list[ray.ObjectRef]] = {}
) -> Stored | None:
    """On the driver: read all that stays in memory and is not `known`, unless a stop is requested meanwhile."""
    node = nodes.own_id()
    sources = {name: ray.put(split.source) for name, split in splits.items() if not split.source.in_memory}
    held = {name: split.source for name, split in splits.items() if not split.is_streamed and name not in known}
    pieces = [p for name, s in held.items() if name in sources for p in _pieces(s, sources[name], range(s.rows), 0)]
    # One execution for all the sets, since starting one costs more than reading a small set.
    # On this node, so that no block is lost with another.
    read = _read(pieces, node, nodes.cpus(node))
    blocks: dict[str, list[ray.ObjectRef]] = dict(known)
    for name, source in held.items():
        blocks[name] = list(map(ray.put, scanning.read_whole(source))) if source.in_memory else []
        missing = 0 if source.in_memory else source.rows
        while missing > 0:
            if stop_requested():
                return None
            ref, rows = next(read)
            blocks[name].append(ref)
            missing -= rows
    for _ in read:  # Lets the execution end.
        pass
    return Stored(blocks, {name: ref for name, ref in sources.items() if name not in blocks}, node)


class OnWorker(Supply):
    """A worker's `Supply`. Its blocks are views of the object store."""

    def __init__(self, stored: Stored, processes: Processes, workers: int) -> None:
        self.resident = {name: _fetch(refs) for name, refs in stored.blocks.items()}
        self.processes = processes
        self._stored, self._workers = stored, workers
        self._cpus = cache(nodes.cpus)  # The head is asked only if a data set is streamed, and then once.

    def read(self, split: Split, rows: np.ndarray, epoch: int) -> list[Block]:
        # An execution for each window, since one that went on would read ahead as far as the object store allows.
        pieces = _pieces(split.source, self._stored.sources[split.name], rows, epoch)
        node = self._stored.node if split.source.local else None
        return _fetch([ref for ref, _ in _read(pieces, node, self._cpus(node) // self._workers)])


def _pieces(source: Source, ref: ray.ObjectRef, rows: np.ndarray | range, epoch: int) -> list[_Piece]:
    return [_Piece(ref, own, epoch, len(own) * source.row_bytes) for own in source.pieces(rows)]


class _Pieces(ray.data.Datasource):
    def __init__(self, pieces: list[_Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def estimate_inmemory_data_size(self) -> int:
        return sum(piece.size for piece in self._pieces)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        return [
            ray_internals.read_task(partial(_read_tables, piece), len(piece.rows), piece.size) for piece in self._pieces
        ]


def _read(pieces: list[_Piece], node: str | None, tasks: int) -> Iterator[tuple[ray.ObjectRef, int]]:
    if not pieces:
        return
    dataset = ray.data.read_datasource(
        _Pieces(pieces),
        override_num_blocks=len(pieces),
        # The workers may hold every CPU, so the readers take none, and are limited by number instead.
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=max(1, min(len(pieces), tasks))),
        label_selector={nodes.NODE_ID: node} if node else None,
    )
    try:
        # A later epoch may wait long for a pipeline's pass. The driver finds hangs.
        yield from ray_internals.blocks_in_order(dataset, may_stall=any(piece.epoch for piece in pieces))
    except LockstepError as error:
        raise getattr(error, "cause", error) from None


def _read_tables(piece: _Piece) -> Iterator[pa.Table]:
    blocks = ray.get(piece.source).read_piece(piece.rows, piece.epoch)
    return (pa.Table.from_batches([arrow.to_stored(block)]) for block in blocks)


def _fetch(refs: list[ray.ObjectRef]) -> list[Block]:
    # Ray Data joins a task's tables into one, with a chunk for each. Combining the chunks would copy them.
    return [
        block
        for stored in ray.get(refs)
        for block in ([stored] if isinstance(stored, dict) else map(arrow.from_stored, stored.to_batches()))
    ]
