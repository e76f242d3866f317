"""What every kind of data set has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lockstep.datasets.columns import Block


@dataclass(frozen=True)
class Piece:
    """Consecutive rows, and the plain function that reads them in a thread or a Ray Data task."""

    rows: int
    size: int
    """About how many bytes the rows take in memory."""
    read: Callable[[], Iterator[Block]]
    local: bool
    """Only the machine that started the run is sure to have the files."""


class Source(ABC):
    """A data set: rows in a fixed order."""

    rows: int

    @abstractmethod
    def fingerprint(self) -> str:
        """A checksum that changes when the rows do, and not when they merely move."""

    @abstractmethod
    def parts(self) -> list[Piece] | Block:
        """The pieces to read, in order, or the rows themselves if they are in memory."""


def read_here(source: Source) -> list[Block]:
    """Read a whole data set in this process."""
    parts = source.parts()
    if isinstance(parts, dict):
        return [parts]
    with ThreadPoolExecutor(max_workers=8) as pool:
        return [block for blocks in pool.map(lambda piece: list(piece.read()), parts) for block in blocks]
