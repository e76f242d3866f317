"""Between Arrow and blocks: users' tables on the way in, and Lockstep's own in the cache and the object store."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.datasets import ragged
from lockstep.datasets.columns import Block, Column, count_rows
from lockstep.datasets.errors import Refused, fill_advice

_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")


def from_arrow(batch: pa.RecordBatch, where: str, fill: Mapping[str, Any]) -> Block:
    """Convert a user's columns, without a copy where their layout allows. `fill` replaces missing values."""
    return {
        field.name: convert(array, field, f"Column {field.name!r} of {where}", fill.get(field.name))
        for field, array in zip(batch.schema, batch.columns, strict=True)
    }


def convert(array: pa.Array, field: pa.Field, what: str, fill: Any = None) -> Column:
    """One column of `from_arrow`."""
    depth, inner = nesting(array.type)
    if not is_number(inner):
        # Such a column could make a reader unpickle what the file holds.
        if pa.types.is_struct(inner) and any(child.name.startswith("lockstep.") for child in inner):
            raise Refused(f"{what} has an entry whose name begins with 'lockstep.', which is reserved. Rename it.")
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        if not depth and isinstance(array, pa.ExtensionArray):
            array = array.storage
        kind = _without_views(array.type) if depth or inner.num_fields else inner
        array = array if array.type == kind else array.cast(kind)
        return array if fill is None else _filled(array, fill, what)

    lengths = []
    for level in range(depth + 1):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        if isinstance(fill, list) == (level < depth) and fill is not None:
            array = _filled(array, fill, what)
        if array.null_count:
            for_lists = f"Give fill={{{field.name!r}: []}}, or leave the column out with columns=[...]."
            advice = for_lists if level < depth else fill_advice(field.name)
            raise Refused(f"{what} has missing values, which a tensor cannot hold. {advice}")
        if level < depth:
            lengths.append(_list_lengths(array))
            array = array.flatten()

    values = as_numpy(array)
    if any(len(level) and level.strides[0] and level.min() != level.max() for level in lengths):
        return ragged.build(values, _row_shapes(lengths, what))
    rows = len(lengths[0]) if lengths else len(values)
    if isinstance(field.type, pa.FixedShapeTensorType):
        values = values.reshape(rows, *field.type.shape)
        axes = field.type.permutation or range(values.ndim - 1)
        return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in axes)))
    return values.reshape(rows, *(_ray_tensor_shape(field) or [level[0] if len(level) else 0 for level in lengths]))


def nesting(kind: pa.DataType) -> tuple[int, pa.DataType]:
    """How many levels of lists a type has, and the type inside them."""
    if isinstance(kind, pa.BaseExtensionType):
        return nesting(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return nesting(kind.value_type)
    if is_list(kind):
        depth, inner = nesting(kind.value_type)
        return depth + 1, inner
    # The large types have no limit of 2 GB to a block.
    large = {"string": pa.large_string(), "binary": pa.large_binary()}
    return 0, large.get(str(kind).removesuffix("_view"), kind)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def may_vary(field: pa.Field) -> bool:
    """Whether only a look at every row can tell if a column's tensors have one shape."""
    kind = getattr(field.type, "storage_type", field.type)
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return is_list(kind) and is_number(nesting(kind)[1]) and not _ray_tensor_shape(field)


def numpy_dtype(kind: pa.DataType) -> np.dtype:
    return np.dtype(str(kind).replace("halffloat", "half").replace("float", "single"))


def as_numpy(array: pa.Array) -> np.ndarray:
    # Array.to_numpy imports pandas, which takes longer than reading most data sets.
    if pa.types.is_boolean(array.type):
        return as_numpy(array.cast(pa.uint8())).view(np.bool_)
    dtype = numpy_dtype(array.type)
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def to_stored(block: Block) -> pa.RecordBatch:
    """Tensors are stored as raw bytes, so that every dtype comes back without a copy."""
    fields, arrays = [], []
    for name, column in block.items():
        layout = None
        if isinstance(column, np.ndarray):
            layout = {"numpy": json.dumps([column.dtype.str, column.shape[1:]])}
            buffer = pa.py_buffer(np.ascontiguousarray(column))
            column = pa.Array.from_buffers(pa.binary(column[0].nbytes), count_rows(block), [None, buffer])
        fields.append(pa.field(name, column.type, metadata=layout))
        arrays.append(column)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def from_stored(batch: pa.RecordBatch) -> Block:
    """Undo `to_stored`."""
    block: Block = {}
    for field, array in zip(batch.schema, batch.columns, strict=True):
        block[field.name] = array
        if field.metadata:
            dtype, shape = json.loads(field.metadata[b"numpy"])
            start = array.offset * field.type.byte_width
            block[field.name] = np.ndarray((len(array), *shape), dtype, array.buffers()[1] or b"", start)
    return block


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Arrow cannot gather the string views that Polars writes."""
    if "_view" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([child.with_type(_without_views(child.type)) for child in kind])
    return pa.large_list(_without_views(kind.value_type)) if is_list(kind) else nesting(kind)[1]


def _filled(array: pa.Array, fill: Any, what: str) -> pa.Array:
    try:
        value = pa.scalar(fill)
        if pa.types.is_null(array.type) or (isinstance(fill, float) and not pa.types.is_floating(array.type)):
            array = array.cast(nesting(value.type)[1])
        if pa.types.is_floating(array.type):
            values = as_numpy(filled := array.fill_null(value.cast(array.type)))
            return pa.array(np.where(np.isnan(values), values.dtype.type(fill), values), filled.type)
        return array.fill_null(value.cast(array.type))
    except (pa.ArrowException, TypeError) as error:
        raise Refused(f"{what} holds {array.type}, and cannot be filled with {fill!r}: {error}") from None


def _list_lengths(array: pa.Array) -> np.ndarray:
    if isinstance(array, pa.FixedSizeListArray):
        return np.broadcast_to(array.type.list_size, len(array))
    return np.diff(as_numpy(array.offsets))


def _row_shapes(lengths: list[np.ndarray], what: str) -> np.ndarray:
    """From the lengths of the lists at each level."""
    shapes = np.zeros((len(lengths[0]), len(lengths)), np.int64)
    owners = np.arange(len(shapes))
    for axis, level in enumerate(lengths):
        if axis:
            owners = np.repeat(owners, lengths[axis - 1])
        shapes[owners, axis] = level
        if (shapes[owners, axis] != level).any():
            raise Refused(
                f"{what} has a row whose own lists differ in length, so it is no tensor. "
                "Pad them, or leave the column out with columns=[...]."
            )
    return shapes


def _ray_tensor_shape(field: pa.Field) -> list[int] | None:
    """The shape of a tensor column written by Ray Data, whether or not Ray's types are registered."""
    if getattr(field.type, "extension_name", None) in _RAY_TENSORS:
        return list(field.type.shape)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").decode() in _RAY_TENSORS:
        return list(json.loads(metadata[b"ARROW:extension:metadata"]))
    return None
