"""What every kind of stored data has in common: rows in a fixed order, any of which can be read."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lockstep.datasets import columns
from lockstep.datasets.columns import Block, Kinds
from lockstep.datasets.errors import Refused
from lockstep.datasets.retries import Patience

if TYPE_CHECKING:
    from lockstep.datasets.pipeline import Pipeline

# Gathering a batch visits every block, so large data gets larger blocks instead of more.
_MOST_PIECES = 128
_DECODED_PIECES = 32


class Source(ABC):
    """It is pickled for readers in other processes, so it holds no open file."""

    rows: int
    names: list[str]
    row_bytes: int
    """About how much memory a row takes. It follows from the data alone."""
    edges: np.ndarray | None = None
    """The first row of each part that can only be read whole, and then `rows`. None if any row can be read alone."""
    shapes_known = True
    """Otherwise only a look at every row can tell which columns are sequences."""
    sequences: frozenset[str] = frozenset()
    """The columns that are known to vary in length."""
    faults: Mapping[str, str] = {}
    """Why each of these columns cannot be used. That is an error only if it is still selected when it is read."""
    local = True
    """Only the machine that starts the run is sure to have the files."""
    in_memory = False
    decodes = False
    """Reading is work for the CPU more than for the disk."""
    pipeline: Pipeline | None = None
    """What makes the rows afresh for each epoch, if anything does."""
    repeatable = True
    """The next start will find the same rows."""

    @abstractmethod
    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        """The given rows, which ascend."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A checksum that changes when the rows do, and not when they merely move. Stored runs are compared by it."""

    def key(self) -> str:
        """What names these rows in the cache."""
        return f"{self.rows} {self.names} {self.fingerprint()}"

    def select(self, names: Sequence[str]) -> Self:
        """The same with only these columns."""
        selected = copy.copy(self)
        selected.names = list(names)
        selected.faults = {name: fault for name, fault in self.faults.items() if name in names}
        selected.sequences = self.sequences & set(names)
        return selected

    def pieces(self, rows: np.ndarray | range) -> list[Any]:
        """Ascending rows, cut into the shares of a thread or a task each."""
        size = len(rows) * self.row_bytes
        target = max(columns.BLOCK_BYTES, min(size // _MOST_PIECES, 16 * columns.BLOCK_BYTES))
        if self.decodes:
            target = min(columns.BLOCK_BYTES, max(size // _DECODED_PIECES, columns.BLOCK_BYTES // 64))
        cuts = np.arange(0, len(rows), max(1, target // self.row_bytes))
        if self.edges is not None and isinstance(rows, range):
            cuts = np.unique(self.edges[np.searchsorted(self.edges, cuts + rows.start)]) - rows.start
        return [rows[start:stop] for start, stop in pairwise([*cuts.tolist(), len(rows)]) if start < stop]

    def read_patiently(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        """`read`, which goes on from where it was after an object store's passing error."""
        patience = Patience()
        while True:
            try:
                for block in self.read(rows, epoch):
                    rows, patience = rows[columns.count_rows(block) :], Patience()
                    yield block
                return
            except (OSError, Refused) as error:
                patience.outlast(error)

    def read_piece(self, rows: np.ndarray | range, epoch: int = 0) -> Iterator[Block]:
        """`read`, in blocks of a useful size."""
        rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        size = min(max(columns.BLOCK_BYTES, len(rows) * self.row_bytes // 4), 16 * columns.BLOCK_BYTES)
        return columns.coalesce(self.read_patiently(rows, epoch), 2 * size)

    def _learn(self, kinds: Kinds) -> None:
        self.names = [*kinds, *self.faults]
        self.sequences = frozenset(name for name, kind in kinds.items() if kind.is_sequence)


def by_part(edges: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For ascending rows: each part that has some of them, and their numbers within it."""
    if not len(rows):
        return
    first, last = np.searchsorted(edges, rows[[0, -1]], "right").tolist()
    cuts = np.searchsorted(rows, edges[first - 1 : last + 1])
    for i in np.flatnonzero(np.diff(cuts)).tolist():
        yield first - 1 + i, rows[cuts[i] : cuts[i + 1]] - edges[first - 1 + i]


def checksum(*parts: Any) -> str:
    """A fingerprint of arrays, and of other values by their text."""
    total = 0
    for part in parts:
        data = np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode()
        total = zlib.crc32(data, total)
    return f"{total:08x}"
