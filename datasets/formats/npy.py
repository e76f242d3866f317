"""NumPy files. A .npy file holds rows of one column, and a .npz file rows of a column for each array in it."""

import io
import math
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib import format as npy

from lockstep.datasets.columns import Block, check_row_size, join, pick
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import Files, read_spans
from lockstep.datasets.rows import column_of
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import Source, by_part, checksum


class _Array(NamedTuple):
    path: str
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int | None
    """Of the first row in the file, if rows can be read alone."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Npy(Source):
    """x_0.npy and x_1.npy are the column x. A file named only by a number takes the name of its folder."""

    def __init__(self, files: Files, *, columns: Sequence[str] | None = None) -> None:
        self._files, self.local = files, files.local
        found: dict[str, list[_Array]] = {}
        for arrays in files.each(self._outline, [file.path for file in files.found]):
            for name, array in arrays:
                found.setdefault(name, []).append(array)
        self.names = [find_name(name, list(found), files.root) for name in columns] if columns else list(found)
        self._arrays = {name: _checked(name, found[name]) for name in self.names}
        self._starts = {name: np.cumsum([0, *(a.shape[0] for a in own)]) for name, own in self._arrays.items()}
        counts = {name: int(starts[-1]) for name, starts in self._starts.items()}
        if len(set(counts.values())) > 1:
            raise Refused(f"The columns in {files.root} differ in length: {counts}. Choose some with columns=[...].")
        shards = {name: [re.findall(r"\d+", a.path)[-1:] for a in own] for name, own in self._arrays.items()}
        if len({tuple(int(n) for ns in own for n in ns) for own in shards.values() if len(own) > 1}) > 1:
            raise Refused(
                f"The files of the columns in {files.root} are numbered differently, so rows may not pair up."
            )
        self.rows = max(counts.values(), default=0)
        self._describe()

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        block: Block = {}
        for name in self.names:
            parts = by_part(self._starts[name], rows)
            block |= join([self._read(name, self._arrays[name][number], own) for number, own in parts])
        yield block

    def fingerprint(self) -> str:
        layout = [(name, [array.shape for array in self._arrays[name]]) for name in sorted(self.names)]
        return checksum(self._files.checksum(), layout)

    def select(self, names: Sequence[str]) -> Self:
        selected = super().select(names)
        selected._describe()
        return selected

    def _describe(self) -> None:
        arrays = {name: self._arrays[name] for name in self.names}
        self.row_bytes = max(1, sum(max((a.row_bytes for a in own), default=0) for own in arrays.values()))
        self.shapes_known = all(len({array.shape[1:] for array in own}) == 1 for own in arrays.values())
        whole = [self._starts[name] for name, own in arrays.items() if any(array.offset is None for array in own)]
        self.edges = np.unique(np.concatenate(whole)) if whole else None

    def _outline(self, path: str) -> list[tuple[str, _Array]]:
        with self._files.opened(path, "NumPy") as stream:
            if not path.lower().endswith(".npz"):
                shape, by_column, dtype = _header(stream)
                if not dtype.hasobject and stream.size() < stream.tell() + math.prod(shape) * dtype.itemsize:
                    raise EOFError("it ends too soon")
                folder, file = posixpath.split(path)
                name = re.sub(r"[-_. ]*\d+$", "", posixpath.splitext(file)[0]) or posixpath.basename(folder)
                return [(name, _Array(path, None, shape, dtype, None if by_column else stream.tell()))]
            with zipfile.ZipFile(stream) as archive:
                headers = {member: _header(archive.open(member)) for member in archive.namelist()}
            return [(m.removesuffix(".npy"), _Array(path, m, shape, t, None)) for m, (shape, _, t) in headers.items()]

    def _read(self, name: str, array: _Array, rows: np.ndarray) -> Block:
        with self._files.opened(array.path, "NumPy") as stream:
            if array.offset is None:
                loaded = np.load(io.BufferedReader(stream))
                return pick({name: column_of(loaded[array.member] if array.member else loaded, array.path)}, rows)
            firsts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
            sizes = np.diff(firsts, append=len(rows)) * array.row_bytes
            spans = read_spans(stream, array.offset + rows[firsts] * array.row_bytes, sizes, self.local)
        values = np.frombuffer(spans[0] if len(spans) == 1 else b"".join(spans), array.dtype)
        return {name: column_of(values.reshape(len(rows), *array.shape[1:]), array.path)}


def _header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_old = npy.read_magic(stream) == (1, 0)
    return npy.read_array_header_1_0(stream) if is_old else npy.read_array_header_2_0(stream)


def _checked(name: str, arrays: list[_Array]) -> list[_Array]:
    for array in arrays:
        what = f"{array.member} in {array.path}" if array.member else array.path
        if not array.shape or array.dtype.kind not in "biufcSU":
            held = f"{array.dtype} values" if array.shape else "a single value"
            raise Refused(
                f"{what} holds {held}. Save rows of numbers or text, or leave {name!r} out with columns=[...]."
            )
        check_row_size(array.row_bytes, f"A row of {what}")
        if array.shape[0] and array.dtype.kind not in "SU" and array.dtype != arrays[0].dtype and arrays[0].shape[0]:
            raise Refused(f"Column {name!r} is {array.dtype} in {what}, but {arrays[0].dtype} in {arrays[0].path}.")
    # Columns are paired by position, and x_10.npy would otherwise come before x_9.npy.
    numbered = sorted(arrays, key=lambda a: re.sub(r"\d+", lambda digits: digits[0].zfill(20), a.path))
    return [array for array in numbered if array.shape[0]]
