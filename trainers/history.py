"""A run's history and its usage, as Parquet files that each hold a fixed number of rows."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.datasets import flat
from lockstep.datasets.errors import LockstepError
from lockstep.trainers.storage import Folder

SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("epoch", pa.float64()),
        ("time", pa.float64()),
        ("split", pa.string()),
        ("name", pa.string()),
        ("value", pa.float64()),
    ]
)
ROWS_PER_FILE = 2000
HISTORY, USAGE = "history", "usage"


class Row(NamedTuple):
    step: int
    epoch: float
    time: float
    split: str
    name: str
    value: float


def read(run: Folder, table: str = HISTORY) -> pa.Table:
    """All its rows."""
    folder = run / table
    return pa.concat_tables([_read_file(folder, name) for name in _names(folder)] or [_table([])])


def as_rows(table: pa.Table) -> list[Row]:
    return list(map(Row, *(column.to_pylist() for column in table.columns), strict=True))


def last_values(run: Folder, splits: Collection[str]) -> dict[str, list[Row]]:
    """Each split's rows at its last step. It reads back from the end of the history until it has those of `splits`."""
    folder = run / HISTORY
    found: dict[str, list[Row]] = {}
    goes_on = True
    for name in reversed(_names(folder)):
        missing = set(splits) - found.keys()
        if not goes_on and not missing:
            break
        if goes_on or _may_hold(folder, name, missing):
            table = _read_file(folder, name)
            is_wanted = goes_on or missing.intersection(table["split"].unique().to_pylist())
            for row in reversed(as_rows(table)) if is_wanted else ():
                if row.split not in found or found[row.split][0].step == row.step:
                    found.setdefault(row.split, []).insert(0, row)
            # The rows of one step may begin in the file before.
            goes_on = any(rows[0].step == table["step"][0].as_py() for rows in found.values())
    return found


def _may_hold(folder: Folder, name: str, splits: set[str]) -> bool:
    """By the file's footer, which takes a third of the time of its rows."""
    with suppress(pa.ArrowException):  # Reading the rows says what is wrong.
        group = pq.read_metadata(pa.BufferReader(folder.read(name))).row_group(0)
        if held := group.column(SCHEMA.get_field_index("split")).statistics:
            return any(held.min <= split <= held.max for split in splits)
    return True


class HistoryWriter:
    """Rewrites the last file as it fills, because an object store cannot append."""

    def __init__(self, run: Folder, keep_rows: int | None, table: str = HISTORY) -> None:
        """Drop whatever was logged after the first `keep_rows` rows, if that is given."""
        self._folder = run / table
        names = _names(self._folder)
        if keep_rows is None:
            last = int(names[-1].partition(".")[0]) if names else 0
            keep_rows = last * ROWS_PER_FILE + (len(_read_file(self._folder, names[-1])) if names else 0)
        self._file, rest = divmod(keep_rows, ROWS_PER_FILE)
        for name in reversed(names):
            if name >= _name(self._file + bool(rest)):
                self._folder.delete(name)
        partly_kept = rest and _name(self._file) in names
        self._rows = as_rows(_read_file(self._folder, _name(self._file)))[:rest] if partly_kept else []
        self._unwritten = bool(self._rows)
        self.flush()

    @property
    def rows(self) -> int:
        return self._file * ROWS_PER_FILE + len(self._rows)

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._unwritten = True
        if len(self._rows) == ROWS_PER_FILE:
            self.flush()
            self._file, self._rows = self._file + 1, []

    def flush(self) -> None:
        if self._unwritten:
            sink = pa.BufferOutputStream()
            pq.write_table(_table(self._rows), sink)
            self._folder.write(_name(self._file), sink.getvalue())
            self._unwritten = False


def _name(number: int) -> str:
    return f"{number:08d}.parquet"


def _names(folder: Folder) -> list[str]:
    return [name for name in folder.entries() if re.fullmatch(r"\d{8}\.parquet", name)]


def _read_file(folder: Folder, name: str) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(folder.read(name))).read(use_threads=False)
    except pa.ArrowException as error:
        raise LockstepError(f"{folder}/{name} is damaged ({error}). Delete it to go on without its values.") from None


def _table(rows: list[Row]) -> pa.Table:
    return pa.Table.from_arrays([_array([row[i] for row in rows], f.type) for i, f in enumerate(SCHEMA)], schema=SCHEMA)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        return flat.strings(values)
    return flat.numbers(np.array(values, np.int64 if kind == pa.int64() else np.float64))
