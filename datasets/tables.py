"""Columns as plain Arrow arrays, which any reader of Parquet understands."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lockstep.datasets import ragged
from lockstep.datasets.columns import PICKLED
from lockstep.datasets.flat import numbers, strings
from lockstep.datasets.rows import values_of


def plain_array(values: Any) -> pa.Array:
    """From a block's column, a tensor, or a list with an entry for each row. A row's axes become nested lists."""
    if isinstance(values, pa.Array) and not ragged.is_ragged(values):
        return plain_array(values_of(values)) if values.type == PICKLED else values
    if isinstance(values, torch.Tensor):
        values = _numpy(values)
    if ragged.is_ragged(values) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf"):
        return _nested(*ragged.parts(np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values))
    if all(isinstance(value, str) for value in values):
        return strings(values)
    if all(isinstance(value, torch.Tensor) and value.ndim == values[0].ndim for value in values):
        arrays = list(map(_numpy, values))
        return _nested(np.concatenate([a.reshape(-1) for a in arrays]), np.array([a.shape for a in arrays], np.int64))
    return pa.array(list(map(_python, values)))


def _nested(values: np.ndarray, shapes: np.ndarray) -> pa.Array:
    array = numbers(values)
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
        array = pa.ListArray.from_arrays(numbers(np.append(0, lengths).cumsum(dtype=np.int32)), array)
    return array


def _numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).numpy(force=True)


def _python(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _python(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_python, value))
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
