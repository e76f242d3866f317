"""What files with typed columns have in common."""

import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from lockstep.datasets import arrow
from lockstep.datasets.columns import Block, check_row_size, pick
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import File, Files
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import Source, by_part, checksum


class Outline(NamedTuple):
    """What a file says of itself."""

    schema: pa.Schema
    parts: list[int]
    """The rows of each part that can be read alone."""
    sizes: dict[str, int]
    """About how much memory each column takes."""


class Tabular(Source):
    """Only outlines are read until the run needs the rows."""

    def __init__(self, files: Files, *, columns: Sequence[str] | None = None, fill: Mapping[str, Any] = {}) -> None:
        self._files, self.local = files, files.local
        self._sizes: dict[str, int] = {}
        self._fields: dict[str, pa.Field] = {}
        kept, parts, checked = [], [], None
        for file, outline in zip(files.found, files.each(self._outline, files.found), strict=True):
            if sum(outline.parts):
                kept.append(file)
                parts.append(outline.parts)
                if outline.schema is not checked and not (checked and outline.schema.equals(checked)):
                    self._check_columns(checked := outline.schema, columns, file.path, kept[0].path)
                for name in self._fields:
                    self._sizes[name] = self._sizes.get(name, 0) + outline.sizes[name]
                    check_row_size(outline.sizes[name] / sum(outline.parts), f"A row of {file.path}")
        self._files, self._parts = files.only(kept), parts
        self._starts = np.cumsum([0, *map(sum, parts)])
        self.edges = np.unique(np.cumsum([0, *(rows for own in parts for rows in own)]))
        self.rows, self.names = int(self._starts[-1]), list(self._fields)
        self._fill = {find_name(name, self.names, files.root): value for name, value in fill.items() if kept}
        self._describe()

    @abstractmethod
    def _outline(self, file: File) -> Outline: ...

    @abstractmethod
    def _batches(self, path: str, parts: list[int]) -> Iterator[pa.RecordBatch]:
        """The selected columns of these parts, in slices."""

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        for number, own in by_part(self._starts, rows):
            path, sizes = self._files.found[number].path, self._parts[number]
            parts = dict(by_part(np.cumsum([0, *sizes]), own))
            starts = np.cumsum([0, *(sizes[part] for part in parts)])
            wanted = np.concatenate([within + start for within, start in zip(parts.values(), starts, strict=False)])
            at = 0
            for batch in self._batches(path, list(parts)):
                first, end = np.searchsorted(wanted, [at, at + len(batch)])
                if first < end:
                    yield pick(arrow.from_arrow(batch, path, self._fill), wanted[first:end] - at)
                at += len(batch)
            if at != starts[-1]:
                raise Refused(f"{path} has changed since the run began. Start again once it is written.")

    def fingerprint(self) -> str:
        # Every selection shares one checksum of the files, which takes a pass over them.
        contents = self._files.checksum(zlib.crc32(ascii(sorted(self._fields)).encode()))
        is_as_read = not self._fill and self._fields.keys() == set(self.names)
        return contents if is_as_read else checksum(contents, sorted(self.names), sorted(self._fill.items()))

    def select(self, names: Sequence[str]) -> Self:
        selected = super().select(names)
        selected._describe()
        return selected

    def _describe(self) -> None:
        self.row_bytes = max(1, sum(self._sizes[name] for name in self.names) // max(1, self.rows))
        self.shapes_known = not any(arrow.may_vary(self._fields[name]) for name in self.names)

    def _check_columns(self, schema: pa.Schema, wanted: Sequence[str] | None, path: str, first: str) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise Refused(f"{path} has two columns of one name: {schema.names}. Rename one.")
        # pandas stores an index with no name, or does not, depending on its values.
        names = [name for name in schema.names if not name.startswith("__index_level_")]
        names = [find_name(name, schema.names, path) for name in wanted] if wanted else names
        fields = {name: schema.field(name) for name in names}
        self._fields = self._fields or fields
        for name in sorted(fields.keys() | self._fields.keys()):
            here, before = _describe(fields.get(name)), _describe(self._fields.get(name))
            if {here, before} == {"null", "large_string"}:  # As pandas writes a file whose strings are all missing.
                self._fields[name] = fields[name] if before == "null" else self._fields[name]
            elif here != before:
                raise Refused(
                    f"Column {name!r} is {here} in {path}, but {before} in {first}. "
                    "Write the files alike, or leave the column out with columns=[...]."
                )
            if not arrow.may_vary(self._fields[name]) and fields[name].type != self._fields[name].type:
                self._fields[name] = fields[name] if arrow.may_vary(fields[name]) else self._fields[name]


def _describe(field: pa.Field | None) -> str:
    if field is None:
        return "missing"
    depth, inner = arrow.nesting(field.type)
    return "list of " * depth + str(inner)
