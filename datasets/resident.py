"""Rows held in memory, from which batches are gathered by number."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from lockstep.datasets import columns
from lockstep.datasets.columns import Block

Gathered = dict[str, torch.Tensor | pa.Array]

_LARGE_ROW_BYTES = 8 << 10


def as_block(gathered: Gathered) -> Block:
    return {name: column.numpy() if isinstance(column, torch.Tensor) else column for name, column in gathered.items()}


class Resident:
    """Blocks are never copied or joined, so the workers of a node share one copy of them."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, self.kinds = columns.make_alike(blocks)
        self._starts = np.cumsum([0, *map(columns.count_rows, blocks)])
        self.rows = int(self._starts[-1])
        self.dtypes = {
            name: torch.from_numpy(np.empty(0, column.dtype)).dtype
            for name, column in self.blocks[0].items()
            if isinstance(column, np.ndarray)
        }

    def take(self, rows: np.ndarray, pin: bool = False, names: Sequence[str] | None = None) -> Gathered:
        """A copy of the given rows, in all columns or in those named."""
        groups = self._by_block(rows)
        return {
            name: self._tensor(name, groups, len(rows), pin) if name in self.dtypes else self._array(name, groups)
            for name in names or self.kinds
        }

    def _by_block(self, rows: np.ndarray) -> list[tuple[Block, np.ndarray, np.ndarray]]:
        """For each block that has some of the rows: their numbers in it, and their places in the result."""
        if len(self.blocks) == 1:
            return [(self.blocks[0], rows, np.arange(len(rows)))]
        places = np.argsort(rows)
        ordered = rows[places]
        edges = np.searchsorted(ordered, self._starts)
        return [
            (self.blocks[i], ordered[edges[i] : edges[i + 1]] - self._starts[i], places[edges[i] : edges[i + 1]])
            for i in np.flatnonzero(np.diff(edges)).tolist()
        ]

    def _tensor(
        self, name: str, groups: list[tuple[Block, np.ndarray, np.ndarray]], count: int, pin: bool
    ) -> torch.Tensor:
        # torch allocates, because BLAS rounds differently for differently aligned inputs.
        tensor = torch.empty((count, *self.blocks[0][name].shape[1:]), dtype=self.dtypes[name], pin_memory=pin)
        out = tensor.numpy()
        for block, rows, places in groups:
            if len(self.blocks) == 1:
                block[name].take(rows, axis=0, out=out, mode="clip")  # The default mode copies twice.
            elif out[0].nbytes > _LARGE_ROW_BYTES:  # One copy instead of two.
                for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                    out[place] = block[name][row]
            else:
                out[places] = block[name].take(rows, axis=0)
        return tensor

    def _array(self, name: str, groups: list[tuple[Block, np.ndarray, np.ndarray]]) -> pa.Array:
        parts = [columns.take(block[name], rows) for block, rows, _ in groups]
        if len(self.blocks) == 1:
            return parts[0]
        return columns.take(pa.concat_arrays(parts), np.argsort(np.concatenate([places for _, _, places in groups])))
