"""Gives gathered rows the form in which `step` gets them: padded, and on the device."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lockstep.datasets import card, ragged, rows
from lockstep.datasets.errors import Refused
from lockstep.datasets.resident import Gathered

Pads = Mapping[str, float | None]
"""The columns to pad, each with its value if the user gave one."""

IGNORED_LABEL = -100


def cut_up(gathered: Gathered, sizes: list[int], pads: Pads, device: torch.device) -> list[Any]:
    """A batch for each run of so many rows."""
    spans = list(pairwise(accumulate(sizes, initial=0)))
    columns: dict[str, list[Any]] = {}
    for name, column in gathered.items():
        if isinstance(column, torch.Tensor) and (name not in pads or column.ndim == 1):
            # Detached, so that autograd does not tie the parts together when a step writes into one.
            moved = card.copy_ahead(column, device) if device.type == "cuda" else column
            columns[name] = [part.detach() for part in moved.split_with_sizes(sizes)]
        elif isinstance(column, torch.Tensor) or ragged.is_ragged(column):
            arrays = list(column.numpy()) if isinstance(column, torch.Tensor) else ragged.split(*ragged.parts(column))
            stacked = [to_device(_stack(name, arrays[start:stop], pads, gathered), device) for start, stop in spans]
            columns |= {key: [part[key] for part in stacked] for key in stacked[0]}
        else:
            values = rows.values_of(column)
            values = to_device(values, device) if pa.types.is_nested(column.type) else values
            columns[name] = [values[start:stop] for start, stop in spans]
    return [rows.restore_shape(dict(zip(columns, parts, strict=True))) for parts in zip(*columns.values(), strict=True)]


def collate(items: Sequence[Any], pads: Pads) -> Any:
    """A batch of rows that a function made, in the form that stored rows would have."""
    batch: dict[str, Any] = {}
    columns = rows.by_column(items)
    for name, values in columns.items():
        first = values[0]
        if name not in pads and all(isinstance(v, torch.Tensor) and v.shape == first.shape for v in values):
            batch[name] = torch.stack(values)
            continue
        try:
            column = rows.numbers_of(values)
        except (TypeError, ValueError) as error:
            raise Refused(f"Column {name!r} cannot be put in a batch ({error}).") from None
        if isinstance(column, np.ndarray) and not column.size and isinstance(first, list):
            column = column.astype(np.int64)  # Empty lists have no dtype, and are most often of tokens.
        if column is None:
            batch[name] = values
        elif isinstance(column, np.ndarray) and (name not in pads or column.ndim == 1):
            batch[name] = torch.from_numpy(column)
        else:
            batch |= _stack(name, ragged.split(*ragged.parts(column)), pads, columns)
    return rows.restore_shape(batch)


def to_device(value: Any, device: torch.device) -> Any:
    """Any structure, with its tensors moved."""
    if isinstance(value, torch.Tensor):
        if device.type == "cuda":
            return card.copy_ahead(value, device)
        # BLAS rounds by the layout of its inputs, which must not depend on the process that made them.
        if value.layout == torch.strided and (value.data_ptr() % 64 or not value.is_contiguous()):
            return value.clone(memory_format=torch.contiguous_format)
        return value
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: to_device(entry, device) for key, entry in value.items()})
        return moved
    if hasattr(value, "to") and not isinstance(value, type):
        return value.to(device)
    if isinstance(value, list | tuple):
        entries = [to_device(entry, device) for entry in value]
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, to_device(getattr(value, field.name), device))
    return value


def own_padding(batches: Sequence[Any]) -> str | None:
    """What shows that the user padded these blocks or batches, if anything does."""
    if not isinstance(batches[0], Mapping):
        return None
    if "attention_mask" in batches[0]:
        return "an attention_mask"
    for name, first in batches[0].items():
        if str(getattr(first, "dtype", "")).removeprefix("torch.") in ("int32", "int64"):
            columns = [np.asarray(batch[name]) for batch in batches]
            if min(column.min(initial=0) for column in columns) == IGNORED_LABEL and all(
                (column[column < 0] == IGNORED_LABEL).all() for column in columns
            ):
                return f"-100 in {name!r}"
    return None


def our_padding(batch: Any, names: Iterable[str]) -> str | None:
    """Which of these columns Lockstep had to pad in a batch on the CPU, if any."""
    for name in names if isinstance(batch, Mapping) else ():
        if name in batch and f"{name}_lengths" in batch and (batch[f"{name}_lengths"] < batch[name].shape[1]).any():
            return describe_padding(name)
    return None


def describe_padding(name: str) -> str:
    return f"rows of different lengths in {name!r}"


def pad_value(name: str, dtype: np.dtype, given: float | None) -> float:
    if given is None:
        return IGNORED_LABEL if name == "labels" and dtype.kind == "i" else 0
    if dtype.kind not in "fc" and np.array(given).astype(dtype) != given:
        raise Refused(f"Column {name!r} holds {dtype}, and cannot be padded with {given}.")
    return given


def _stack(name: str, arrays: list[np.ndarray], pads: Pads, taken: Iterable[str]) -> dict[str, torch.Tensor]:
    longest = max(arrays, key=len)
    for array in arrays:
        if (len(array) and array.shape[1:] != longest.shape[1:]) or (name not in pads and len(array) != len(longest)):
            only_length = array.shape[1:] == longest.shape[1:]
            raise Refused(
                f"Column {name!r} has rows of different sizes, {list(array.shape)} and {list(longest.shape)}. "
                + (f"Ask for padding with .pad({name!r})" if only_length else "Give them one size")
                + ("" if only_length else " (ls.read(..., size=) does so for images), in .map or .augment")
                + ", or make the batches with .collate(function)."
            )
    tensor = torch.empty((len(arrays), *longest.shape), dtype=torch.from_numpy(np.empty(0, longest.dtype)).dtype)
    out = tensor.numpy()
    if name in pads:
        out[...] = pad_value(name, out.dtype, pads[name])
    for place, array in zip(out, arrays, strict=True):
        if len(array):
            place[: len(array)] = array
    if name not in pads:
        return {name: tensor}
    if f"{name}_lengths" in taken:
        raise Refused(f"Padding {name!r} adds the column '{name}_lengths', which the data has already. Rename that.")
    return {name: tensor, f"{name}_lengths": torch.tensor([len(array) for array in arrays])}
