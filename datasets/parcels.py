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


def raw(tensor: torch.Tensor) -> np.ndarray:
    """The bytes of a tensor of any dtype: a view, if it is contiguous and on the CPU."""
    return tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return _tensor, (pickle.PickleBuffer(raw(value).data), str(value.dtype), tuple(value.shape))
        if isinstance(value, pa.Array):  # A slice would take the whole array with it.
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented


def _tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    kind = getattr(torch, dtype.removeprefix("torch."))
    if not len(data):
        return torch.empty(shape, dtype=kind)
    if isinstance(owner := getattr(data, "base", None), torch.Tensor):  # So that torch knows if it is pinned.
        return owner.view(kind).view(shape)
    array = np.frombuffer(data, np.uint8)
    return torch.from_numpy(array if array.flags.writeable else array.copy()).view(kind).view(shape)
