"""Reading in this process: some rows, all of them, or one column."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from lockstep.datasets import arrow, columns, spreading
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.forks import Forks
from lockstep.datasets.source import Source
from lockstep.datasets.threads import cores, in_threads

_MOST_THREADS = 16


def check_faults(source: Source) -> None:
    for name, fault in source.faults.items():
        others = [other for other in source.faults if other != name]
        raise Refused(fault + f" These columns cannot be used as they are either: {others!s:.300}" * bool(others))


def find_name(name: str, known: list[str], where: str = "The data") -> str:
    """The column of that name, or else the one that differs from it only in letter case."""
    alike = [other for other in known if other.casefold() == str(name).casefold()]
    if name not in known and len(alike) != 1:
        raise Refused(f"{where} has no column {name!r}. {suggest(str(name), known)}")
    return name if name in known else alike[0]


def read_rows(source: Source, rows: np.ndarray | range, epoch: int = 0) -> list[Block]:
    """Ascending rows, all in memory at once."""
    return [b for blocks in _in_threads(source, source.pieces(rows), epoch) for b in blocks]


def read_whole(source: Source) -> list[Block]:
    if source.in_memory:
        return list(source.read_piece(range(source.rows)))
    if source.decodes:
        return list(columns.coalesce(scan(source), columns.BLOCK_BYTES // 2))
    return read_rows(source, range(source.rows))


def scan(source: Source) -> Iterator[Block]:
    """All rows in order, with few in memory at a time."""
    check_faults(source)
    pieces = source.pieces(range(source.rows))
    if source.decodes and source.local:  # Decoders hold the GIL for much of their time.
        read = spreading.spread(partial(_read, source, 0), pieces, Forks(), len(pieces) > 4)
    elif source.local or max(map(len, pieces), default=0) * source.row_bytes > 4 * columns.BLOCK_BYTES:
        read = (
            columns.coalesce(source.read_patiently(np.arange(p.start, p.stop)), columns.BLOCK_BYTES // 4)
            for p in pieces
        )
    else:
        read = _in_threads(source, pieces, 0)
    for blocks in read:
        yield from blocks


def column(source: Source, name: str, numbers: bool = False) -> np.ndarray:
    """A number for each row. Unless it must hold `numbers`, text gives its rank among the column's values."""
    blocks = list(scan(source.select([name])))
    values = columns.join(blocks)[name] if blocks else np.empty(0)
    if isinstance(values, np.ndarray) and values.size == len(values):
        return values.reshape(-1)
    if isinstance(values, np.ndarray) or pa.types.is_nested(values.type) or numbers:
        kind = columns.kinds_of({name: values})[name]
        raise Refused(f"Column {name!r} holds {kind}, not one {'number' if numbers else 'value'} for each row.")
    import pyarrow.compute as pc

    return arrow.as_numpy(pc.rank(values, tiebreaker="dense")).astype(np.int64) - 1


def _in_threads(source: Source, pieces: list[np.ndarray | range], epoch: int) -> Iterator[list[Block]]:
    if len(pieces) == 1:
        return iter([_read(source, epoch, pieces[0])])
    return in_threads(partial(_read, source, epoch), pieces, min(cores() * (1 if source.local else 4), _MOST_THREADS))


def _read(source: Source, epoch: int, piece: np.ndarray | range) -> list[Block]:
    return list(source.read_piece(piece, epoch))
