"""Arrow arrays made without `pa.array`, which imports pandas and so takes longer than a small epoch."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def strings(values: Sequence[str]) -> pa.Array:
    texts = [value.encode() for value in values]
    buffers = [np.cumsum([0, *map(len, texts)], dtype=np.int32), b"".join(texts)]
    return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(pa.py_buffer, buffers)])


def numbers(values: np.ndarray) -> pa.Array:
    """From a contiguous array with one axis."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])
