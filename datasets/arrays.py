"""A data set given as a dict of arrays."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lockstep.datasets.columns import Block, Column, count_rows
from lockstep.datasets.errors import Refused
from lockstep.datasets.source import Source


class Arrays(Source):
    """Columns of equal length: NumPy arrays, tensors or lists."""

    def __init__(self, arrays: Mapping[str, Any], where: str) -> None:
        self._block = {name: _column(values, f"Column {name!r} of {where}") for name, values in arrays.items()}
        lengths = {name: len(column) for name, column in self._block.items()}
        if len(set(lengths.values())) > 1:
            raise Refused(f"The columns of {where} differ in length: {lengths}. Give each one entry per row.")
        self.rows = count_rows(self._block) if self._block else 0

    def fingerprint(self) -> str:
        checksum = 0
        for name, column in sorted(self._block.items()):
            if isinstance(column, np.ndarray):
                checksum = zlib.crc32(f"{name} {column.dtype} {column.shape}".encode(), checksum)
                checksum = zlib.crc32(column.data, checksum)
            else:
                checksum = zlib.crc32(f"{name} {column.to_pylist()!a}".encode(), checksum)
        return f"{checksum:08x}"

    def parts(self) -> Block:
        return self._block


def _column(values: Any, what: str) -> Column:
    try:
        if np.ma.is_masked(values):
            raise TypeError("it has masked values")
        array = values.numpy(force=True) if isinstance(values, torch.Tensor) else _as_array(values)
        if array.ndim == 0:
            raise TypeError(f"it is a single {type(values).__name__}")
        if array.dtype.kind in "biufc":
            return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        listed = pa.array(array.tolist())
        if not (pa.types.is_string(listed.type) or pa.types.is_binary(listed.type) or len(listed) == 0):
            raise TypeError(f"it holds {listed.type} values as Python objects, or has gaps")
        return listed
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise Refused(
            f"{what} cannot be used ({error}). Give numbers of one shape, or strings, with one entry per row."
        ) from None


def _as_array(values: Any) -> np.ndarray:
    # NumPy would pad every string to the longest, and drop the zeros that end one.
    is_text = isinstance(values, list | tuple) and any(isinstance(value, str | bytes) for value in values)
    return np.asarray(values, dtype=object if is_text else None)
