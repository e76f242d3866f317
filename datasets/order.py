"""Which rows are in step k, and which worker takes which of them. Pure arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lockstep.datasets.seeds import derive

# Stored runs resume on these numbers: changing one is a change of format.
CHUNKS = 512
_LANES = 64
_STEPS_SORTED_TOGETHER = 128


class Cut(NamedTuple):
    """A micro-batch: its number within the batch, and its rows as offsets."""

    number: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Order:
    """The training rows of every step. An epoch is a run of windows, each a whole number of steps.

    With no `window` there is one, a full permutation. Otherwise each takes a chunk from every 512th of the data,
    so that sorted data is still mixed evenly. Its chunks are shuffled, laid end to end, and cut into lanes. A lane
    is shuffled within itself, and fills the same places in each batch, so a worker reads only some of the lanes.
    """

    rows: int
    """Of an epoch."""
    batch_size: int
    seed: int
    window: int | None = None
    weights: np.ndarray | None = None
    """Of each stored row, if rows are drawn. A row's second draw in an epoch is its number plus `len(weights)`."""
    lengths: np.ndarray | None = None
    """Of each stored row, if batches are to hold rows of about one length."""
    shuffled: bool = True
    drop_last: bool = False

    @property
    def epoch_rows(self) -> int:
        """The rows that an epoch trains on."""
        return self.rows - self.rows % self.batch_size if self.drop_last else self.rows

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.epoch_rows // self.batch_size)

    def windows(self, epoch: int, first: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """From the window that holds step `first` of an epoch on: its first step there, and its rows in order."""
        steps, size = self.steps_per_epoch, self.batch_size
        drawn = None if self.weights is None else self._draw(epoch, self.weights)
        count = -(-steps // max(1, self.window // size)) if self.window and self.window < self.rows else 1
        starts = np.arange(count + 1) * steps // count
        edges = np.append(starts[:-1] * size, self.rows)
        chunks = self._chunks(epoch, np.diff(edges)) if count > 1 and self.shuffled else None
        for number in range(int(np.searchsorted(starts, first, "right")) - 1, count):
            if not self.shuffled:
                rows, lanes = np.arange(edges[number], edges[number + 1]), [0, size]
            elif chunks is None:
                rows, lanes = self._random("order", epoch).permutation(self.rows), [0, size]
            else:
                lanes = (np.arange(min(_LANES, size) + 1) * size // min(_LANES, size)).tolist()
                rows = self._deal(chunks[0][number], chunks[1][number], lanes, self._random("window", epoch, number))
            rows = rows if drawn is None else drawn[rows]
            if self.lengths is not None:
                _group(rows, self.lengths, lanes, self._random("lengths", epoch, number))
            yield int(starts[number]), rows[: self.epoch_rows - edges[number]]

    def permutation(self, epoch: int) -> np.ndarray:
        """All rows in the order of one epoch."""
        return np.concatenate([rows for _, rows in self.windows(epoch)])

    def batch(self, step: int) -> np.ndarray:
        """The rows of one step, counted from 0."""
        epoch, index = divmod(step, self.steps_per_epoch)
        start, rows = next(self.windows(epoch, index))
        return rows[(index - start) * self.batch_size :][: self.batch_size]

    def epochs_in(self, steps: int) -> int:
        """How many epochs the first `steps` steps reach into."""
        return -(-steps // self.steps_per_epoch)

    def samples_after(self, steps: int) -> int:
        """How many rows the first `steps` steps hold."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.epoch_rows + rest * self.batch_size

    def steps_for(self, samples: int) -> int:
        """The fewest steps that hold `samples` rows."""
        epochs, rest = divmod(samples, self.epoch_rows)
        return epochs * self.steps_per_epoch + -(-rest // self.batch_size)

    def _random(self, purpose: str, *position: int) -> np.random.RandomState:
        return random_state(self.seed, purpose, *position)

    def _draw(self, epoch: int, weights: np.ndarray) -> np.ndarray:
        """Each row as often as its weight asks, rounded up or down at random. All first draws come first."""
        random = self._random("draw", epoch)
        shuffled = random.permutation(len(weights))
        totals = np.cumsum(weights[shuffled])
        marks = np.minimum(np.floor(totals / totals[-1] * self.rows + random.random_sample()), self.rows)
        counts = np.diff(marks.astype(np.int64), prepend=0)
        repeat = np.arange(self.rows) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.sort(np.repeat(shuffled, counts) + repeat * len(weights))

    def _chunks(self, epoch: int, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the size of each chunk of each window, given the windows' sizes."""
        random = self._random("chunks", epoch)
        strata = min(CHUNKS, int(windows.max()))
        sizes = np.diff(windows[:, None] * np.arange(strata + 1) // strata)
        starts = np.empty_like(sizes)
        at = int(random.randint(self.rows))  # So that the cuts fall elsewhere in each epoch.
        for stratum in range(strata):
            turns = random.permutation(len(windows))
            stops = at + np.cumsum(sizes[turns, stratum])
            starts[turns, stratum], at = stops - sizes[turns, stratum], int(stops[-1])
        return starts, sizes

    def _deal(
        self, starts: np.ndarray, sizes: np.ndarray, lanes: list[int], random: np.random.RandomState
    ) -> np.ndarray:
        turns = random.permutation(len(sizes))
        starts, sizes = starts[turns], sizes[turns]
        count = int(sizes.sum())
        laid = (np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(count)) % self.rows
        steps, rest = divmod(count, self.batch_size)
        grid = np.empty((steps + 1, self.batch_size), np.int64)
        at = 0
        for left, right in pairwise(lanes):
            full, extra = steps * (right - left), max(0, min(right, rest) - left)
            lane = random.permutation(laid[at : at + full + extra])
            grid[:steps, left:right] = lane[:full].reshape(steps, right - left)
            grid[steps, left : left + extra] = lane[full:]
            at += len(lane)
        return grid.reshape(-1)[:count]


def random_state(seed: int, purpose: str, *position: int) -> np.random.RandomState:
    """NumPy freezes RandomState's stream for good, and does not freeze Generator's."""
    return np.random.RandomState(divmod(derive(seed, purpose, *position), 2**32))


def _group(rows: np.ndarray, lengths: np.ndarray, lanes: list[int], random: np.random.RandomState) -> None:
    """In place: sort each lane of some steps by length, and then shuffle the steps."""
    grid = rows[: len(rows) // lanes[-1] * lanes[-1]].reshape(-1, lanes[-1])
    for start in range(0, len(grid), _STEPS_SORTED_TOGETHER):
        for left, right in pairwise(lanes):
            lane = grid[start : start + _STEPS_SORTED_TOGETHER, left:right]
            flat = lane.reshape(-1)
            lane[:] = flat[np.argsort(lengths[flat % len(lengths)], kind="stable")].reshape(lane.shape)
    grid[:] = grid[random.permutation(len(grid))]


def count_cuts(rows: int, micro_batch: int) -> int:
    """Into how many micro-batches `cut` cuts."""
    return -(-rows // micro_batch) - (micro_batch == 2 and rows > 2 and rows % 2 == 1)


def cut(rows: int, micro_batch: int, numbers: range | None = None) -> list[Cut]:
    """Cut rows into micro-batches, in a way that does not depend on the workers. `numbers` picks some of them.

    Batch norm cannot train on one row, so a single row left over borrows one from the
    micro-batch before it, or joins that one if it has none to spare.
    """
    count = count_cuts(rows, micro_batch)
    edges = {count - 1: rows - 2} if micro_batch > 2 and count > 1 and rows % micro_batch == 1 else {}
    edges[count] = rows
    return [
        Cut(number, edges.get(number, number * micro_batch), edges.get(number + 1, (number + 1) * micro_batch))
        for number in (range(count) if numbers is None else numbers)
    ]


def dealt(rows: int, micro_batch: int, rank: int, workers: int) -> range:
    """The numbers of one worker's micro-batches: consecutive, possibly none, and number 0 always on rank 0."""
    each, extra = divmod(count_cuts(rows, micro_batch), workers)
    first = rank * each + min(rank, extra)
    return range(first, first + each + (rank < extra))


@lru_cache(maxsize=16)
def share(rows: int, micro_batch: int, rank: int, workers: int) -> tuple[Cut, ...]:
    """One worker's micro-batches of a batch."""
    return tuple(cut(rows, micro_batch, dealt(rows, micro_batch, rank, workers)))
