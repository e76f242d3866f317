"""Pickles tensors as their bare bytes. torch's own way is slow, and writes addresses and whole storages."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import torch


def dumps(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """With `buffers`, the bytes of arrays are added to that list instead of being copied."""
    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return stream.getvalue()


def loads(pickled: bytes, buffers: Iterable[Any] = ()) -> Any:
    return pickle.loads(pickled, buffers=buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().reshape(-1)
            return _tensor, (flat.contiguous().view(torch.uint8).numpy(), str(value.dtype), tuple(value.shape))
        if isinstance(value, pa.Array):  # A slice would take the whole array with it.
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented


def _tensor(raw: np.ndarray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    kind = getattr(torch, dtype.removeprefix("torch."))
    if not raw.size:
        return torch.empty(shape, dtype=kind)
    return torch.from_numpy(raw if raw.flags.writeable else raw.copy()).view(kind).view(shape)
