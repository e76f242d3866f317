"""Columns as the workers hold them: NumPy for what becomes a tensor, Arrow for what stays a list."""

import json
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from lockstep.datasets.errors import Refused

Column: TypeAlias = np.ndarray | pa.Array
Block = dict[str, Column]
"""Consecutive rows of a data set."""

_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")


def from_arrow(batch: pa.RecordBatch, where: str) -> Block:
    """Convert Arrow columns, without a copy where their layout allows."""
    return {
        field.name: _convert(array, field, f"Column {field.name!r} of {where}")
        for field, array in zip(batch.schema, batch.columns, strict=True)
    }


def join(blocks: Sequence[Block]) -> Block:
    """Lay blocks end to end."""
    if len(blocks) == 1:
        return blocks[0]
    return {
        name: (np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays)([b[name] for b in blocks])
        for name, first in blocks[0].items()
    }


def check_alike(blocks: Sequence[Block], where: str) -> None:
    """Refuse blocks whose tensors could not be stacked into one batch."""
    for name, first in blocks[0].items():
        if isinstance(first, np.ndarray):
            for block in blocks:
                if block[name].shape[1:] != first.shape[1:]:
                    raise _ragged(f"Column {name!r} of {where}", first.shape[1:], block[name].shape[1:])


def count_rows(block: Block) -> int:
    return len(next(iter(block.values())))


def count_bytes(block: Block) -> int:
    return sum(column.nbytes for column in block.values())


def nesting(kind: pa.DataType) -> tuple[int, pa.DataType]:
    """How many levels of lists a type has, and the type inside them."""
    if isinstance(kind, pa.BaseExtensionType):
        return nesting(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return nesting(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        depth, inner = nesting(kind.value_type)
        return depth + 1, inner
    # The large types have no limit of 2 GB to a block.
    return 0, {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, kind)


def _convert(array: pa.Array, field: pa.Field, what: str) -> Column:
    depth, inner = nesting(array.type)
    if not (pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)):
        return array if depth or array.type == inner else array.cast(inner)

    shape = [len(array)]
    for level in range(depth + 1):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        if array.null_count:
            raise Refused(
                f"{what} has missing values, which a tensor cannot hold. "
                "Fill them in, drop those rows, or leave the column out with columns=[...]."
            )
        if level < depth:
            shape.append(_list_length(array, what))
            array = array.flatten()

    values = _as_numpy(array).reshape(shape)
    if isinstance(field.type, pa.FixedShapeTensorType):
        values = values.reshape(shape[0], *field.type.shape)
        axes = field.type.permutation or range(values.ndim - 1)
        return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in axes)))
    return values.reshape(shape[0], *(_ray_tensor_shape(field) or shape[1:]))


def _list_length(array: pa.Array, what: str) -> int:
    if isinstance(array, pa.FixedSizeListArray):
        return int(array.type.list_size)
    lengths = np.diff(_as_numpy(array.offsets))
    if lengths.size and lengths.min() != lengths.max():
        raise _ragged(what, (int(lengths.min()),), (int(lengths.max()),))
    return int(lengths.max(initial=0))


def _as_numpy(array: pa.Array) -> np.ndarray:
    # Array.to_numpy imports pandas, which takes longer than reading most data sets.
    if pa.types.is_boolean(array.type):
        return _as_numpy(array.cast(pa.uint8())).view(np.bool_)
    dtype = np.dtype(str(array.type).replace("halffloat", "half").replace("float", "single"))
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def _ray_tensor_shape(field: pa.Field) -> list[int] | None:
    """The shape of a tensor column written by Ray Data, whether or not Ray's types are registered."""
    if getattr(field.type, "extension_name", None) in _RAY_TENSORS:
        return list(field.type.shape)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").decode() in _RAY_TENSORS:
        return list(json.loads(metadata[b"ARROW:extension:metadata"]))
    return None


def _ragged(what: str, one: tuple[int, ...], other: tuple[int, ...]) -> Refused:
    return Refused(
        f"{what} has rows of different sizes, {list(one)} and {list(other)}. "
        "Pad them to one size, or leave the column out with columns=[...]."
    )
