"""Columns whose rows are arrays of different shapes.

They are Arrow structs of each row's bytes and shape, so that Arrow gathers, joins and stores them.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_MARK = "lockstep.array "


def is_ragged(column: object) -> bool:
    return isinstance(column, pa.StructArray) and column.type.num_fields == 2 and column.type[0].name.startswith(_MARK)


def build(values: np.ndarray, shapes: np.ndarray) -> pa.Array:
    """From all values end to end, and the shape of each row."""
    values, shapes = np.ascontiguousarray(values), np.ascontiguousarray(shapes, np.int64)
    offsets = np.concatenate([[0], np.cumsum(shapes.prod(1))]) * values.itemsize
    rows = len(shapes)
    data = pa.Array.from_buffers(pa.large_binary(), rows, [None, pa.py_buffer(offsets), pa.py_buffer(values)])
    shape = pa.Array.from_buffers(pa.binary(8 * shapes.shape[1]), rows, [None, pa.py_buffer(shapes)])
    return pa.StructArray.from_arrays([data, shape], [_MARK + values.dtype.str, "shape"])


def from_arrays(arrays: Sequence[np.ndarray]) -> pa.Array:
    """From arrays with the same number of axes."""
    return build(np.concatenate([array.reshape(-1) for array in arrays]), np.array([array.shape for array in arrays]))


def parts(column: np.ndarray | pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """What `build` takes, without a copy. A column of one shape has these too."""
    if isinstance(column, np.ndarray):
        return column.reshape(-1), np.broadcast_to(np.array(column.shape[1:], np.int64), (len(column), column.ndim - 1))
    data, shape = column.field(0), column.field(1)
    dtype, width = np.dtype(column.type[0].name.removeprefix(_MARK)), shape.type.byte_width
    offsets = np.frombuffer(data.buffers()[1], np.int64, len(data) + 1, data.offset * 8)
    start, stop = int(offsets[0]), int(offsets[-1])
    values = np.frombuffer(data.buffers()[2] or b"", dtype, (stop - start) // dtype.itemsize, start)
    return values, np.ndarray((len(shape), width // 8), np.int64, shape.buffers()[1], shape.offset * width)


def split(values: np.ndarray, shapes: np.ndarray) -> list[np.ndarray]:
    """Each row, as a view of the values."""
    sizes = shapes.prod(1)
    spans = zip(np.cumsum(sizes).tolist(), sizes.tolist(), shapes.tolist(), strict=True)
    return [values[stop - size : stop].reshape(shape) for stop, size, shape in spans]
