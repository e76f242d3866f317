"""A data set held in memory, from which batches are gathered by row number."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lockstep.datasets.columns import Block, check_alike, count_bytes, count_rows

Batch = dict[str, Any]


class Resident:
    """Blocks are never copied or joined, so the workers of a node share one copy of them."""

    def __init__(self, blocks: Sequence[Block], name: str, device: torch.device) -> None:
        check_alike(blocks, f"the {name!r} data")
        self._blocks = blocks
        self._device = device
        self._starts = np.cumsum([0, *map(count_rows, blocks)])
        self._dtypes = {
            name: torch.from_numpy(np.empty(0, column.dtype)).dtype
            for name, column in blocks[0].items()
            if isinstance(column, np.ndarray)
        }
        self.rows = int(self._starts[-1])
        self.row_bytes = max(1, sum(map(count_bytes, blocks)) // self.rows)

    def take(self, rows: np.ndarray) -> Batch:
        """The given rows, as fresh tensors on the device and lists."""
        groups = self._by_block(rows)
        return {
            name: (self._tensor if name in self._dtypes else self._list)(name, groups, len(rows))
            for name in self._blocks[0]
        }

    def padding(self) -> str | None:
        """What shows that rows are padded, if anything does."""
        if "attention_mask" in self._dtypes:
            return "an attention_mask"
        for name, dtype in self._dtypes.items():
            if dtype in (torch.int32, torch.int64):
                columns = [block[name] for block in self._blocks]
                if min(column.min(initial=0) for column in columns) == -100 and all(
                    (column[column < 0] == -100).all() for column in columns
                ):
                    return f"-100 in {name!r}"
        return None

    def _by_block(self, rows: np.ndarray) -> list[tuple[Block, np.ndarray, np.ndarray]]:
        """For each block that has some of the rows: their numbers in it, and their places in the result."""
        if len(self._blocks) == 1:
            return [(self._blocks[0], rows, np.arange(len(rows)))]
        places = np.argsort(rows)
        ordered = rows[places]
        edges = np.searchsorted(ordered, self._starts)
        return [
            (self._blocks[i], ordered[edges[i] : edges[i + 1]] - self._starts[i], places[edges[i] : edges[i + 1]])
            for i in np.flatnonzero(np.diff(edges)).tolist()
        ]

    def _tensor(self, name: str, groups: list[tuple[Block, np.ndarray, np.ndarray]], count: int) -> torch.Tensor:
        # torch allocates, because BLAS rounds differently for differently aligned inputs.
        shape = (count, *self._blocks[0][name].shape[1:])
        tensor = torch.empty(shape, dtype=self._dtypes[name], pin_memory=self._device.type == "cuda")
        out = tensor.numpy()
        for block, rows, places in groups:
            if len(self._blocks) == 1:
                block[name].take(rows, axis=0, out=out, mode="clip")  # The default mode copies twice.
            else:
                out[places] = block[name].take(rows, axis=0)
        return tensor.to(self._device, non_blocking=True)

    def _list(self, name: str, groups: list[tuple[Block, np.ndarray, np.ndarray]], count: int) -> list[Any]:
        out: list[Any] = [None] * count
        for block, rows, places in groups:
            column: pa.Array = block[name]
            for place, value in zip(places.tolist(), column.take(rows).to_pylist(), strict=True):
                out[place] = value
        return out
