"""A source in memory."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.datasets import arrow, columns
from lockstep.datasets.columns import Block, Column
from lockstep.datasets.errors import Refused
from lockstep.datasets.rows import column_of
from lockstep.datasets.source import Source


class Arrays(Source):
    """Columns of equal length: NumPy arrays, tensors, Arrow arrays or lists."""

    in_memory = True

    def __init__(self, block: Block, rows: int | None = None, faults: Mapping[str, str] = {}) -> None:
        self._block, self.faults = block, faults
        self.rows = rows or (columns.count_rows(block) if block else 0)
        self.row_bytes = max(1, columns.count_bytes(block) // max(1, self.rows))
        self._learn(columns.kinds_of(block))

    @classmethod
    def of(cls, arrays: Mapping[str, Any], where: str, fill: Mapping[str, Any]) -> Arrays:
        """From a user's values."""
        block, faults, lengths = {}, {}, {}
        for name, values in arrays.items():
            what = f"Column {name!r} of {where}"
            try:
                block[name] = _column(name, values, what, fill.get(name))
            except Refused as fault:
                if not isinstance(values, pa.Array | pa.ChunkedArray):
                    raise
                faults[name] = str(fault)
            lengths[name] = len(values)
        if len(set(lengths.values())) > 1:
            raise Refused(f"The columns of {where} differ in length: {lengths}. Give each one entry per row.")
        return cls(block, max(lengths.values(), default=0), faults)

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        block = {name: self._block[name] for name in self.names}
        if rows[-1] - rows[0] == len(rows) - 1:
            yield {name: column[rows[0] : rows[-1] + 1] for name, column in block.items()}
        else:
            yield columns.pick(block, rows)

    def fingerprint(self) -> str:
        checksum = 0
        for name in sorted(self._block.keys() & self.names):
            column = self._block[name]
            if isinstance(column, np.ndarray):
                checksum = zlib.crc32(f"{name} {column.dtype} {column.shape}".encode(), checksum)
                checksum = zlib.crc32(column.data, checksum)
            elif isinstance(column, pa.StructArray):
                values = columns.Checksum()
                values.add({name: column})
                checksum = zlib.crc32(f"{columns.kinds_of({name: column})} {values}".encode(), checksum)
            else:
                checksum = zlib.crc32(f"{name} {column.to_pylist()!a}".encode(), checksum)
        return f"{checksum:08x}"


def _column(name: str, values: Any, what: str, fill: Any) -> Column:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if fill is not None and isinstance(values, list | tuple):
            values = [fill if value is None else value for value in values]
        column = column_of(values, what)
        has_nan = fill is not None and isinstance(column, np.ndarray) and column.dtype.kind == "f"
        return np.where(np.isnan(column), column.dtype.type(fill), column) if has_nan else column
    chunks = [chunk for chunk in getattr(values, "chunks", [values]) if len(chunk)]
    blocks = [{name: arrow.convert(chunk, pa.field(name, values.type), what, fill)} for chunk in chunks]
    return columns.join(blocks)[name] if blocks else np.empty(0)
