"""A data set of Parquet files."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from lockstep.datasets import columns as cols
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.locations import is_local, locate
from lockstep.datasets.source import Piece, Source

_SUFFIXES = (".parquet", ".parq", ".pq")
_BLOCK_BYTES = 16 << 20
# Decoding a list takes about eight times its size, so it goes in slices that stay in the CPU's cache.
_DECODE_BYTES = 256 << 10


class _RowGroup(NamedTuple):
    path: str
    number: int
    rows: int
    size: int


def read(path: str | os.PathLike[str], *, columns: Sequence[str] | None = None) -> Source:
    """A data set from a Parquet file, or from all those under a folder in order of name.

    `path` may be a URI. `columns` names the columns to read; by default all are.
    """
    return Parquet(path, columns)


class Parquet(Source):
    """Parquet files. Only their footers are read until the run needs the rows."""

    def __init__(self, location: str | os.PathLike[str], columns: Sequence[str] | None) -> None:
        self._filesystem, root = locate(location)
        self._paths: list[str] = []
        self._groups: list[_RowGroup] = []
        self._kinds: dict[str, tuple[int, pa.DataType]] = {}
        for path in _list_files(self._filesystem, root):
            with _open(self._filesystem, path) as file:
                if file.metadata.num_rows:
                    self._check_columns(file.schema_arrow, [columns] if isinstance(columns, str) else columns, path)
                    self._paths.append(path)
                    self._groups += _row_groups(file, path, list(self._kinds))
        self.rows = sum(group.rows for group in self._groups)

    def _check_columns(self, schema: pa.Schema, wanted: Sequence[str] | None, path: str) -> None:
        for name in wanted or ():
            if name not in schema.names:
                raise Refused(f"{path} has no column {name!r}. {suggest(name, schema.names)}")
        if len(set(schema.names)) < len(schema.names):
            raise Refused(f"{path} has two columns of one name: {schema.names}. Rename one.")
        # pandas stores an index with no name, or does not, depending on its values.
        names = wanted or [name for name in schema.names if not name.startswith("__index_level_")]
        kinds = {name: cols.nesting(schema.field(name).type) for name in names}
        self._kinds = self._kinds or kinds
        for name in sorted(kinds.keys() | self._kinds.keys()):
            if kinds.get(name) != self._kinds.get(name):
                raise Refused(
                    f"Column {name!r} is {_describe(kinds.get(name))} in {path}, but "
                    f"{_describe(self._kinds.get(name))} in {self._paths[0]}. "
                    "Write the files alike, or leave the column out with columns=[...]."
                )

    def fingerprint(self) -> str:
        checksum = zlib.crc32(ascii(sorted(self._kinds)).encode())
        for path in self._paths:
            with self._filesystem.open_input_stream(path) as stream:
                while data := stream.read(4 << 20):
                    checksum = zlib.crc32(data, checksum)
        return f"{checksum:08x}"

    def parts(self) -> list[Piece]:
        # Gathering a batch visits every block, so large data gets larger blocks instead of more.
        target = max(_BLOCK_BYTES, min(sum(group.size for group in self._groups) // 128, 16 * _BLOCK_BYTES))
        pieces, groups, size = [], [], 0
        for group in self._groups:
            groups.append(group)
            size += group.size
            if size >= target or group is self._groups[-1]:
                reader = partial(_read_groups, self._filesystem, groups, list(self._kinds), 2 * target)
                pieces.append(Piece(sum(g.rows for g in groups), size, reader, is_local(self._filesystem)))
                groups, size = [], 0
        return pieces


def _list_files(filesystem: fs.FileSystem, root: str) -> list[str]:
    kind = filesystem.get_file_info(root).type
    if kind == fs.FileType.NotFound:
        raise Refused(f"There is no file or folder {root}.")
    if kind == fs.FileType.File:
        return [root]
    paths = sorted(
        entry.path
        for entry in filesystem.get_file_info(fs.FileSelector(root, recursive=True))
        if entry.is_file
        and entry.path.lower().endswith(_SUFFIXES)
        # Spark's unfinished output and macOS's "._" twins carry the suffix too.
        and not any(part[0] in "._" for part in PurePosixPath(entry.path).relative_to(root).parts)
    )
    if not paths:
        raise Refused(f"{root} holds no Parquet files (names that end in {', '.join(_SUFFIXES)}).")
    return paths


@contextmanager
def _open(filesystem: fs.FileSystem, path: str) -> Iterator[pq.ParquetFile]:
    try:
        with filesystem.open_input_file(path) as stream:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise Refused(f"{path} cannot be read as Parquet: {error}") from None


def _row_groups(file: pq.ParquetFile, path: str, names: list[str]) -> Iterator[_RowGroup]:
    prefixes = tuple(f"{name}." for name in names)
    leaves = [i for i in range(len(file.schema)) if f"{file.schema.column(i).path}.".startswith(prefixes)]
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        # A lower bound: encoding shrinks the stored size, and a decoded value takes a byte at least.
        size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in map(group.column, leaves))
        if group.num_rows:
            yield _RowGroup(path, number, group.num_rows, max(size, 1))


def _read_groups(
    filesystem: fs.FileSystem, groups: list[_RowGroup], names: list[str], block_bytes: int
) -> Iterator[cols.Block]:
    slices, size = [], 0
    for group in groups:
        with _open(filesystem, group.path) as file:
            rows = max(1, _DECODE_BYTES * group.rows // group.size)
            for batch in file.iter_batches(rows, [group.number], names, use_threads=False):
                slices.append(cols.from_arrow(batch, group.path))
                cols.check_alike([slices[0], slices[-1]], group.path)
                size += cols.count_bytes(slices[-1])
                if size >= block_bytes:
                    yield cols.join(slices)
                    slices, size = [], 0
    if slices:
        yield cols.join(slices)


def _describe(kind: tuple[int, pa.DataType] | None) -> str:
    return "missing" if kind is None else "list of " * kind[0] + str(kind[1])
