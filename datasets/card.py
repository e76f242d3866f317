"""The way of rows onto a GPU: they stay there if they fit, and are otherwise copied beside the training."""

from collections.abc import Container
from functools import cache

import numpy as np
import torch

from lockstep.datasets import parcels
from lockstep.datasets.resident import Gathered, Resident

_UPLOAD_BYTES = 64 << 20
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""torch cannot index the former on every device."""


class OnCard:
    """Resident rows, whose columns of numbers are gathered on the card."""

    def __init__(self, data: Resident, names: list[str], device: torch.device) -> None:
        self._data, self._device = data, device
        self._columns = {name: self._upload(name) for name in names}

    @staticmethod
    def needs(data: Resident, padded: Container[str]) -> dict[str, int]:
        """The bytes of each column that can be there."""
        names = [name for name, c in data.blocks[0].items() if isinstance(c, np.ndarray) and name not in padded]
        return {name: sum(block[name].nbytes for block in data.blocks) for name in names}

    def take(self, rows: np.ndarray, pin: bool = False) -> Gathered:
        """A copy of the given rows."""
        numbers = torch.from_numpy(rows.astype(np.int64))
        numbers = (pinned(numbers) if pin else numbers).to(self._device, non_blocking=True)
        taken = {
            name: column.view(_SIGNED.get(column.dtype, column.dtype)).index_select(0, numbers).view(column.dtype)
            for name, column in self._columns.items()
        }
        rest = [name for name in self._data.kinds if name not in taken]
        both = {**taken, **(self._data.take(rows, pin, rest) if rest else {})}
        return {name: both[name] for name in self._data.kinds}

    def _upload(self, name: str) -> torch.Tensor:
        """In parts, so that the host needs no second copy."""
        data, first = self._data, self._data.blocks[0][name]
        column = torch.empty((data.rows, *first.shape[1:]), dtype=data.dtypes[name], device=self._device)
        count = max(1, _UPLOAD_BYTES // max(1, column[:1].nbytes))
        for start in range(0, data.rows, count):
            part = data.take(np.arange(start, min(start + count, data.rows)), names=[name])[name]
            column[start : start + count].copy_(part)
        return column


def copy_ahead(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On a stream of its own, the copy does not wait for the steps that the host has queued."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(device, non_blocking=True)
    training, copying = torch.cuda.current_stream(device), _stream(device)
    with torch.cuda.stream(copying):
        moved = pinned(tensor).to(device, non_blocking=True)
    training.wait_stream(copying)
    moved.record_stream(training)
    return moved


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.is_pinned():
        return tensor
    # Tensor.pin_memory would wake every thread of torch's pool for the copy, on cores that are making batches.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    if tensor.numel():
        parcels.raw(copy)[:] = parcels.raw(tensor)
    return copy


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
