"""Columns as the workers hold them: NumPy for numbers of one shape, Arrow for all else."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lockstep.datasets import parcels, ragged
from lockstep.datasets.errors import Refused

type Column = np.ndarray | pa.Array
Block = dict[str, Column]
"""Some rows of a data set."""

BLOCK_BYTES = 16 << 20
MOST_ROW_BYTES = 256 << 20


class Kind(NamedTuple):
    """What a column holds."""

    type: str
    """A NumPy dtype, or an Arrow type."""
    shape: tuple[int | None, ...] | None
    """Of a row, with None for each axis that varies. None if the column does not hold numbers."""

    @property
    def is_sequence(self) -> bool:
        """Whether only the length of a row varies, so that it can be padded."""
        return self.shape is not None and self.shape[:1] == (None,) and None not in self.shape[1:]

    def __str__(self) -> str:
        if self.shape is None:
            return self.type.removeprefix("large_")
        return self.type + str(["n" if size is None else size for size in self.shape] or "").replace("'", "")


Kinds = dict[str, Kind]

PICKLED = pa.struct([("lockstep.pickle", pa.large_binary())])
_OBJECTS = Kind("Python objects", None)


def count_rows(block: Mapping[str, Column]) -> int:
    return len(next(iter(block.values())))


def count_bytes(block: Block) -> int:
    return sum(column.nbytes for column in block.values())


def check_row_size(size: float, what: str) -> None:
    if size > MOST_ROW_BYTES:
        raise Refused(
            f"{what} takes {size / 2**20:,.0f} MiB, and a row may take {MOST_ROW_BYTES >> 20} MiB. Cut it up."
        )


def kinds_of(block: Block) -> Kinds:
    return {name: _kind(column) for name, column in block.items()}


def merge_kinds(ours: Kinds, theirs: Kinds) -> Kinds:
    """The kinds that hold the rows of both."""
    if ours == theirs:
        return ours
    if ours.keys() != theirs.keys():
        raise Refused(f"Some rows have the columns {sorted(ours)} and others {sorted(theirs)}. Give all the same.")
    return {name: _merge(name, kind, theirs[name]) for name, kind in ours.items()}


def conform(block: Block, kinds: Kinds) -> Block:
    """The block with these columns, each of its kind."""
    return {name: _conform(block[name], kind) for name, kind in kinds.items()}


def make_alike(blocks: Sequence[Block]) -> tuple[list[Block], Kinds]:
    """Blocks that differ, as when only one has lists of several lengths, in the kinds that hold them all."""
    kinds = reduce(merge_kinds, map(kinds_of, blocks))
    return [conform(block, kinds) for block in blocks], kinds


def join(blocks: Sequence[Block]) -> Block:
    """Lay blocks end to end."""
    if len(blocks) == 1:
        return blocks[0]
    blocks, _ = make_alike(blocks)
    return {
        name: (_concatenate if isinstance(first, np.ndarray) else pa.concat_arrays)([b[name] for b in blocks])
        for name, first in blocks[0].items()
    }


def coalesce(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """The same rows in blocks of at least `size` bytes, but for the last."""
    held, held_bytes = [], 0
    for block in blocks:
        held.append(block)
        held_bytes += count_bytes(block)
        if held_bytes >= size:
            joined, held, held_bytes = join(held), [], 0
            yield joined
    if held:
        yield join(held)


def recut(blocks: Iterable[Block], rows: int) -> Iterator[Block]:
    """The same rows in blocks of exactly `rows`, but for the last."""
    held, missing = [], rows
    for block in blocks:
        start, stop = 0, count_rows(block)
        while start < stop:
            count = min(missing, stop - start)
            held.append({name: column[start : start + count] for name, column in block.items()})
            start, missing = start + count, missing - count
            if not missing:
                yield join(held)
                held, missing = [], rows
    if held:
        yield join(held)


def take(column: Column, rows: np.ndarray) -> Column:
    """A copy of the given rows."""
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    # pa.array imports pandas, which takes longer than reading most data sets.
    buffer = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
    return column.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def pickled(values: Iterable[object]) -> pa.Array:
    """A column of any Python objects."""
    return pa.StructArray.from_arrays([pa.array(map(parcels.dumps, values), pa.large_binary())], fields=PICKLED)


def pick(block: Block, rows: np.ndarray) -> Block:
    """The given rows, which ascend. All of them are the block itself."""
    return block if len(rows) == count_rows(block) else {name: take(column, rows) for name, column in block.items()}


class Checksum:
    """Of the values of blocks, wherever they are cut. Stored runs are compared by it."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[int, int]] = {}

    def add(self, block: Block) -> None:
        for name, column in block.items():
            if isinstance(column, np.ndarray) or ragged.is_ragged(column):
                values, sizes = ragged.parts(column)
            elif column.type in (pa.large_string(), pa.large_binary()) and not column.null_count:
                values, sizes = _as_bytes(column)
            else:
                texts = [v if isinstance(v, bytes) else _text(v).encode() for v in column.to_pylist()]
                values, sizes = np.frombuffer(b"".join(texts), np.uint8), np.array([len(text) for text in texts])
            of_values, of_sizes = self._sums.get(name, (0, 0))
            self._sums[name] = (
                zlib.crc32(np.ascontiguousarray(values).data, of_values),
                zlib.crc32(sizes.tobytes(), of_sizes),
            )

    def __str__(self) -> str:
        return f"{zlib.crc32(ascii(sorted(self._sums.items())).encode()):08x}"


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    # From Arrow's allocator, since malloc's heaps grow with each window that other threads pass through them.
    room = pa.allocate_buffer(sum(array.nbytes for array in arrays))
    return np.concatenate(arrays, out=np.ndarray((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype, room))


def _text(value: object) -> str:
    return value if isinstance(value, str) else ascii(value)


def _as_bytes(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, column.offset * 8)
    return np.frombuffer(column.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]], np.diff(offsets)


# An empty list says nothing of the axes inside it, so it fits any.
_ANY = -1


def _kind(column: Column) -> Kind:
    if isinstance(column, np.ndarray):
        shape = column.shape[1:]
        return Kind(column.dtype.name, shape if shape[:1] != (0,) else (0, *(size or _ANY for size in shape[1:])))
    if not ragged.is_ragged(column):
        return _OBJECTS if column.type == PICKLED else Kind(str(column.type), None)
    values, shapes = ragged.parts(column)
    inner = shapes[shapes[:, 0] > 0, 1:]
    sizes = [set(np.unique(axis).tolist()) or {_ANY} for axis in (shapes[:, 0], *inner.T)]
    return Kind(values.dtype.name, tuple(found.pop() if len(found) == 1 else None for found in sizes))


def _merge(name: str, ours: Kind, theirs: Kind) -> Kind:
    if ours == theirs or (theirs.type == "null" and ours.shape is None):
        return ours
    if ours.type == "null" and theirs.shape is None:
        return theirs
    if _OBJECTS in (ours, theirs) and (ours.shape or theirs.shape):  # Such as an empty list, among lists of words.
        return _OBJECTS
    if ours.shape and theirs.shape:
        axes = max(len(ours.shape), len(theirs.shape))
        one, other = (shape + (_ANY,) * (axes - 1) * (shape == (0,)) for shape in (ours.shape, theirs.shape))
        ours, theirs = Kind(ours.type, one), Kind(theirs.type, other)
    if ours.shape is None or theirs.shape is None or len(ours.shape) != len(theirs.shape):
        ours, theirs = (Kind("missing", None) if kind.type == "null" else kind for kind in (ours, theirs))
        raise Refused(f"Column {name!r} is {ours} in some rows and {theirs} in others. Give all rows one kind.")
    pairs = zip(ours.shape, theirs.shape, strict=True)
    shape = tuple(b if a == _ANY else a if b in (a, _ANY) else None for a, b in pairs)
    return Kind(np.promote_types(ours.type, theirs.type).name, shape)


def _conform(column: Column, kind: Kind) -> Column:
    if kind == _OBJECTS and _kind(column) != kind:
        is_numbers = _kind(column).shape is not None
        return pickled(
            [row.tolist() for row in ragged.split(*ragged.parts(column))] if is_numbers else [None] * len(column)
        )
    if kind.shape is None:
        is_blank = pa.types.is_null(column.type) and kind.type != "null"  # type: ignore[union-attr]
        return pa.nulls(len(column), pa.type_for_alias(kind.type)) if is_blank else column
    shape = [0 if size == _ANY else size for size in kind.shape]
    if None not in shape:
        values = column if isinstance(column, np.ndarray) else ragged.parts(column)[0]
        return values.astype(kind.type, copy=False).reshape(len(column), *shape)
    values, shapes = ragged.parts(column)
    if not isinstance(column, np.ndarray) and values.dtype == kind.type and shapes.shape[1] == len(shape):
        return column
    if shapes.shape[1] != len(shape):
        shapes = np.zeros((len(column), len(shape)), np.int64)
    return ragged.build(values.astype(kind.type, copy=False), shapes)
