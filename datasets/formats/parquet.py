"""Parquet files."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.datasets import arrow
from lockstep.datasets.files import File
from lockstep.datasets.formats.tabular import Outline, Tabular

# Decoding a list takes about eight times its size, so it goes in slices that stay in the CPU's cache.
_DECODE_BYTES = 256 << 10
# Without it, a whole row group is read before any of it is decoded.
_BUFFER_BYTES = 4 << 20


class Parquet(Tabular):
    """Its parts are the row groups."""

    _last: tuple[Any, pa.Schema, list[tuple[str, int]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def _outline(self, file: File) -> Outline:
        with self._files.opened(file.path, "Parquet") as stream:
            metadata = pq.read_metadata(stream)
            last = self._last
            if not (last and last[0].schema.equals(metadata.schema) and last[0].metadata == metadata.metadata):
                schema = pq.ParquetFile(stream, metadata=metadata).schema_arrow
                last = self._last = (
                    metadata,
                    schema,
                    [leaf for field in schema for leaf in _leaves(field, field.type)],
                )
        _, schema, leaves = last
        sizes = dict.fromkeys(schema.names, 0)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        for group in groups:
            for number, (name, width) in enumerate(leaves[: group.num_columns]):
                chunk = group.column(number)
                sizes[name] += width * chunk.num_values or 8 * chunk.num_values + chunk.total_uncompressed_size
        return Outline(schema, [group.num_rows for group in groups], sizes)

    def _batches(self, path: str, parts: list[int]) -> Iterator[pa.RecordBatch]:
        with self._files.opened(path, "Parquet") as stream:
            file = pq.ParquetFile(stream, page_checksum_verification=True, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            rows = max(1, _DECODE_BYTES // self.row_bytes)
            for part in parts:
                for batch in file.iter_batches(rows, [part], self.names, use_threads=False):
                    yield batch.select(self.names)


def _leaves(field: pa.Field, kind: pa.DataType) -> list[tuple[str, int]]:
    """For each of Parquet's columns in a field: the field's name, and the bytes of a value if they are fixed."""
    inner = arrow.nesting(kind)[1]
    if inner.num_fields:
        return [leaf for i in range(inner.num_fields) for leaf in _leaves(field, inner.field(i).type)]
    return [(field.name, arrow.numpy_dtype(inner).itemsize if arrow.is_number(inner) else 0)]
