"""Writes the predictions that the workers send as a folder of Parquet files, which appear only when all are there."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.datasets import columns, flat, scanning
from lockstep.datasets.data import Data
from lockstep.datasets.errors import Refused
from lockstep.datasets.source import Source
from lockstep.datasets.tables import plain_array
from lockstep.trainers.display import Display
from lockstep.trainers.events import Event, Predicted
from lockstep.trainers.storage import Folder
from lockstep.trainers.writer import Writer

# Readers of Parquet pass over a folder whose name begins so.
_UNFINISHED = "_unfinished"


def check_free(out: Folder) -> None:
    """Earlier predictions are never overwritten."""
    if out.is_file or out.entries().keys() - {_UNFINISHED, ".DS_Store"}:
        raise Refused(f"{out} is not an empty folder. Delete it, or choose another out.")


def chosen_columns(data: Data, names: Sequence[str]) -> Source | None:
    """The input columns to write beside the predictions."""
    if names and data.live.evaluation:
        raise Refused("columns= needs stored rows, and these are made afresh. Return those columns from predict_step.")
    if not names:
        return None
    scanning.check_faults(source := data.source.select([scanning.find_name(name, data.columns) for name in names]))
    return source


class PredictionWriter(Writer):
    """A file for each part, named by its first row, so that the files' order is that of the rows."""

    def __init__(self, out: Folder, inputs: Source | None, classes: Mapping[str, list[Any]]) -> None:
        super().__init__(Display(0))
        self._out, self._unfinished, self._inputs, self._classes = out, out / _UNFINISHED, inputs, classes
        self._schemas: dict[str, pa.Schema] = {}

    def begin(self) -> None:
        """Before each try."""
        self.drain()
        self._schemas.clear()
        self._unfinished.delete_all()
        self._unfinished.create()

    def send(self, event: Event) -> None:
        self.check()
        if isinstance(event, Predicted):
            self._saving = self._submit(self._add, event)

    def finish(self) -> None:
        self.wait_until_saved()
        try:  # A part in which all values were missing or empty does not know their type.
            schema = pa.unify_schemas(list(self._schemas.values()), promote_options="permissive")
        except pa.ArrowException as error:
            raise Refused(f"predict_step gave different kinds of values in one column: {error}") from None
        for name, own in self._schemas.items():
            if own.names != schema.names:
                raise Refused(
                    f"predict_step returned the columns {own.names}, and also {schema.names}. Keep them the same."
                )
            if own != schema:
                self._write(name, pq.ParquetFile(pa.BufferReader(self._unfinished.read(name))).read().cast(schema))
        self._unfinished.move_to(self._out)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._unfinished.delete_all()

    def _add(self, part: Predicted) -> None:
        table = part.table
        if self._inputs:
            block = columns.join(list(self._inputs.read(np.arange(part.first_row, part.first_row + len(table)))))
            for place, name in enumerate(self._inputs.names):
                if name in table.column_names:
                    raise Refused(f"{name!r} is in columns=, and predict_step returns it too. Leave one out.")
                table = table.add_column(place, name, self._input(name, block[name]))
        self._write(f"part-{part.first_row:012d}.parquet", table)

    def _input(self, name: str, column: columns.Column) -> pa.Array:
        """A folder's labels are written as their names."""
        if name not in self._classes or not isinstance(column, np.ndarray) or column.ndim > 1:
            return plain_array(column)
        names = [*map(str, self._classes[name]), ""]
        return flat.strings([names[index] for index in np.maximum(column, -1).tolist()])

    def _write(self, name: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        texts = [field.name for field in table.schema if field.type in (pa.string(), pa.large_string())]
        pq.write_table(table, sink, use_dictionary=texts)  # For scores, a dictionary only takes time.
        self._unfinished.write(name, sink.getvalue())
        self._schemas[name] = table.schema
