"""Between blocks and the rows that users' functions take and return."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lockstep.datasets import arrow, parcels, ragged
from lockstep.datasets.columns import PICKLED, Block, Column, pickled
from lockstep.datasets.errors import Refused

PART = "lockstep.part"
"""The column that says which part of a mix a row is from."""
# A torch Dataset's items need not be dicts. These are the columns of one that is a tuple, or a single value.
_ENTRY, _WHOLE = "lockstep.entry ", "lockstep.item"


class AnyCase(dict[str, Any]):
    """A row or a batch from a text file, whose header another program may write in another letter case."""

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[self._spelling(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._spelling(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._spelling(name), default)

    def _spelling(self, name: Any) -> Any:
        if super().__contains__(name):
            return name
        return next((key for key in self if key.casefold() == str(name).casefold()), name)


def rows_of(block: Block, any_case: bool = False, copy: bool = True) -> list[Any]:
    """Each row, as a dict that the caller may change. Without `copy`, that changes the block too."""
    make = AnyCase if any_case else dict
    rows = [
        make(zip(block, row, strict=True))
        for row in zip(*(values_of(column, copy) for column in block.values()), strict=True)
    ]
    return list(map(restore_shape, rows)) if _WHOLE in block or f"{_ENTRY}0" in block else rows


def restore_shape(columns: dict[str, Any]) -> Any:
    """A row or a batch, as the tuple or single value that it was made from, if it was."""
    if PART in columns:  # Its part of the mix does this.
        return columns
    if _WHOLE in columns:
        return columns[_WHOLE]
    return tuple(columns.values()) if f"{_ENTRY}0" in columns else columns


def values_of(column: Column, copy: bool = True) -> list[Any]:
    """Tensors for arrays, NumPy scalars for single numbers, and Python's own types for the rest."""
    if isinstance(column, np.ndarray):
        return list(column if column.ndim == 1 else map(torch.from_numpy, column.copy() if copy else column))
    if ragged.is_ragged(column):
        values, shapes = ragged.parts(column)
        return list(map(torch.from_numpy, ragged.split(values.copy(), shapes)))
    if column.type == PICKLED:
        return list(map(parcels.loads, column.field(0).to_pylist()))
    values = column.to_pylist()
    return _with_tensors(values, column.type) if pa.types.is_struct(arrow.nesting(column.type)[1]) else values


def copied(value: Any) -> Any:
    """A deep copy, of a row whose owner may use it again. torch's own would copy all that a tensor is a view of."""
    if isinstance(value, str | bytes | int | float | np.generic | None):
        return value
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (dict, AnyCase):
        return type(value)({key: copied(entry) for key, entry in value.items()})
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else deepcopy(value)


def is_reused(first: Any, second: Any) -> bool:
    """Whether two rows share a container or an array, which their maker may have filled twice."""
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.layout == torch.strided and first.data_ptr() == second.data_ptr()
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.ctypes.data == second.ctypes.data
    if isinstance(first, dict) and isinstance(second, dict):
        return first is second or any(map(is_reused, first.values(), second.values(), strict=False))
    both = isinstance(first, list | tuple) and isinstance(second, list | tuple)
    return both and (first is second or any(map(is_reused, first[:8], second[:8], strict=False)))


def by_column(rows: Sequence[Any]) -> dict[str, list[Any]]:
    """The values of each column."""
    named = [row if isinstance(row, dict) else _named(row) for row in rows]
    for row in named:
        if row.keys() != named[0].keys():
            raise Refused(f"Some rows have the columns {list(named[0])} and others {list(row)}. Give all the same.")
    if not named[0] or not all(isinstance(name, str) for name in named[0]):
        raise Refused(f"A row has the columns {list(named[0])}. It needs at least one, and each a string for a name.")
    return {name: [row[name] for row in named] for name in named[0]}


def block_of(rows: Sequence[Any]) -> Block:
    return {name: column_of(values, f"Column {name!r}") for name, values in by_column(rows).items()}


def column_of(values: Any, what: str) -> Column:
    """From an array, a tensor, or a sequence with an entry for each row."""
    try:
        column = numbers_of(values)
        if column is not None:
            return column
        values = values.tolist() if isinstance(values, np.ndarray) else values
        for plain, kind in ((type(None), pa.null()), (str, pa.large_string()), (bytes, pa.large_binary())):
            if all(value is None or isinstance(value, plain) for value in values):
                return pa.array(values, kind)
        if any(isinstance(value, str | bytes) for value in values):
            raise TypeError("it mixes text with other values")
        return pickled(values)
    except Exception as error:
        raise Refused(f"{what} cannot be used ({error}). Give one kind of value, with one entry per row.") from None


def numbers_of(values: Any) -> Column | None:
    """The column, if it holds numbers."""
    if np.ma.is_masked(values):
        raise TypeError("it has masked values")
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"it is a single {type(values).__name__}")
    if hasattr(values, "__array__") or not len(values) or isinstance(values[0], int | float | np.number | np.bool_):
        array = _as_array(values)
        if array.dtype.kind in "biufc":
            return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        values = array if hasattr(values, "__array__") else values
    if any(isinstance(value, str | bytes | Mapping) for value in values):
        return None

    arrays = [None if value is None else _numbers_or_none(value) for value in values]
    found = [array for array in arrays if array is not None]
    if len(found) < len(arrays):
        if found and len(found) + sum(value is None for value in values) == len(arrays):
            raise TypeError("it has gaps, which a tensor cannot hold")
        return None
    # An empty list has no dtype or inner axes of its own. Any dtype wins over bool.
    axes = max(array.ndim for array in found)
    for i, value in enumerate(values):
        if isinstance(value, list | tuple) and not value:
            found[i] = np.zeros((0,) * axes, bool)
    if any(array.ndim != axes for array in found):
        raise TypeError("its rows differ in their number of axes")
    return np.stack(found) if all(array.shape == found[0].shape for array in found) else ragged.from_arrays(found)


def _as_array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _numbers_or_none(value: Any) -> np.ndarray | None:
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic | list | tuple | int | float):
        return None
    try:
        array = _as_array(value)
    except ValueError:  # Its own lists differ in length.
        return None
    return array if array.dtype.kind in "biufc" else None


def _named(row: Any) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return dict(row)
    return {f"{_ENTRY}{i}": v for i, v in enumerate(row)} if isinstance(row, tuple | list) else {_WHOLE: row}


def _with_tensors(values: list[Any], kind: pa.DataType) -> list[Any]:
    """The values of a type with structs in it, where each list of numbers has become a tensor."""
    inner = arrow.nesting(kind)[1]
    kind = getattr(kind, "storage_type", kind)
    present = [value for value in values if value is not None]
    if pa.types.is_struct(kind):
        for child in kind:
            for value, entry in zip(present, _with_tensors([v[child.name] for v in present], child.type), strict=True):
                value[child.name] = entry
    elif arrow.is_list(kind) and arrow.is_number(inner):
        return [_tensor_or_list(value, kind, inner) for value in values]
    elif arrow.is_list(kind) and pa.types.is_struct(inner):
        _with_tensors([entry for value in present for entry in value], kind.value_type)
    return values


def _tensor_or_list(value: list[Any] | None, kind: pa.DataType, inner: pa.DataType) -> Any:
    array = _numbers_or_none(value)
    if array is None:
        return value
    if not value:
        shape = [0]
        while arrow.is_list(kind := kind.value_type):
            shape.append(getattr(kind, "list_size", 0))
        array = array.reshape(shape)
    return torch.from_numpy(array.astype(arrow.numpy_dtype(inner)))
