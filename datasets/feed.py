"""One worker's micro-batches, for training and for evaluation."""

from collections.abc import Iterator
from itertools import accumulate, count, islice, pairwise
from typing import NamedTuple

import numpy as np

from lockstep.datasets.order import Cut, Order, share
from lockstep.datasets.resident import Batch, Resident

# A gather has a fixed cost, so small batches are gathered many at a time.
_GATHER_BYTES = 4 << 20
_GATHER_MICRO_BATCHES = 64


class MicroBatch(NamedTuple):
    number: int
    rows: int
    columns: Batch


class Share(NamedTuple):
    """One worker's part of a step."""

    batch_rows: int
    micro_batches: list[MicroBatch]


class Feed:
    """Cuts a resident data set into the micro-batches of one rank."""

    def __init__(self, data: Resident, micro_batch: int, rank: int, workers: int) -> None:
        self._data = data
        self._seat = (micro_batch, rank, workers)
        self._per_gather = max(1, min(_GATHER_MICRO_BATCHES, _GATHER_BYTES // (data.row_bytes * micro_batch)))

    def steps(self, order: Order, first: int) -> Iterator[Share]:
        """This rank's share of every step from `first` on."""
        stride = max(1, self._per_gather // max(1, len(share(order.batch_size, *self._seat))))
        first_epoch, index = divmod(first, order.steps_per_epoch)
        # Gathers start at fixed steps, so that a resumed run lays its batches out in memory as before.
        skip = index % stride
        index -= skip
        for epoch in count(first_epoch):
            permutation = order.permutation(epoch)
            for start in range(index * order.batch_size, order.rows, stride * order.batch_size):
                rows = permutation[start : start + stride * order.batch_size]
                batches = [rows[at : at + order.batch_size] for at in range(0, len(rows), order.batch_size)]
                cuts = [share(len(batch), *self._seat) for batch in batches]
                gathered = self._gather(
                    [
                        (cut, batch[cut.start : cut.stop])
                        for batch, own in zip(batches, cuts, strict=True)
                        for cut in own
                    ]
                )
                shares = [
                    Share(len(batch), list(islice(gathered, len(own))))
                    for batch, own in zip(batches, cuts, strict=True)
                ]
                yield from shares[skip:]
                skip = 0
            index = 0

    def once(self) -> Iterator[MicroBatch]:
        """This rank's share of one pass in stored order. Each row goes to exactly one rank."""
        cuts = share(self._data.rows, *self._seat)
        for at in range(0, len(cuts), self._per_gather):
            yield from self._gather([(cut, np.arange(cut.start, cut.stop)) for cut in cuts[at : at + self._per_gather]])

    def _gather(self, wanted: list[tuple[Cut, np.ndarray]]) -> Iterator[MicroBatch]:
        if not wanted:
            return
        sizes = [len(rows) for _, rows in wanted]
        columns = {
            name: [column[a:b] for a, b in pairwise(accumulate(sizes, initial=0))]
            if isinstance(column, list)
            # Detached, so that autograd does not tie the parts together when a step writes into one.
            else [part.detach() for part in column.split_with_sizes(sizes)]
            for name, column in self._data.take(np.concatenate([rows for _, rows in wanted])).items()
        }
        for i, (cut, rows) in enumerate(wanted):
            yield MicroBatch(cut.number, len(rows), {name: parts[i] for name, parts in columns.items()})
