"""Which rows are in step k, and which worker takes which of them. Pure arithmetic."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lockstep.datasets.seeds import derive


class Cut(NamedTuple):
    """A micro-batch: its number within the batch, and its rows as offsets."""

    number: int
    start: int
    stop: int


@dataclass(frozen=True)
class Order:
    """The training rows of every step: a new full permutation each epoch, cut into batches."""

    rows: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def permutation(self, epoch: int) -> np.ndarray:
        """All rows in the order of one epoch."""
        # NumPy freezes RandomState's stream for good, and does not freeze Generator's.
        words = divmod(derive(self.seed, "order", epoch), 2**32)
        return np.random.RandomState(words).permutation(self.rows)

    def batch(self, step: int) -> np.ndarray:
        """The rows of one step, counted from 0."""
        epoch, index = divmod(step, self.steps_per_epoch)
        return self.permutation(epoch)[index * self.batch_size : (index + 1) * self.batch_size]

    def samples_after(self, steps: int) -> int:
        """How many rows the first `steps` steps hold."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.rows + rest * self.batch_size

    def steps_for(self, samples: int) -> int:
        """The fewest steps that hold `samples` rows."""
        epochs, rest = divmod(samples, self.rows)
        return epochs * self.steps_per_epoch + -(-rest // self.batch_size)


def cut(rows: int, micro_batch: int) -> list[Cut]:
    """Cut rows into micro-batches, in a way that does not depend on the workers.

    Batch norm cannot train on one row, so a single row left over borrows one from the
    micro-batch before it, or joins that one if it has none to spare.
    """
    starts = list(range(0, rows, micro_batch))
    if micro_batch > 1 and len(starts) > 1 and rows - starts[-1] == 1:
        if micro_batch > 2:
            starts[-1] -= 1
        else:
            starts.pop()
    return [Cut(number, *span) for number, span in enumerate(zip(starts, [*starts[1:], rows], strict=True))]


@lru_cache(maxsize=16)
def share(rows: int, micro_batch: int, rank: int, workers: int) -> tuple[Cut, ...]:
    """One worker's micro-batches: consecutive, possibly none, and number 0 always on rank 0."""
    cuts = cut(rows, micro_batch)
    each, extra = divmod(len(cuts), workers)
    first = rank * each + min(rank, extra)
    return tuple(cuts[first : first + each + (rank < extra)])
