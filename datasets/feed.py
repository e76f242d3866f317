"""One worker's micro-batches, for training and for evaluation."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from lockstep.datasets import batches, live, scanning, spreading
from lockstep.datasets.card import OnCard
from lockstep.datasets.columns import Block
from lockstep.datasets.forks import Forks
from lockstep.datasets.order import Cut, Order, cut, dealt, share
from lockstep.datasets.resident import Resident, as_block
from lockstep.datasets.rows import AnyCase
from lockstep.datasets.splits import Split
from lockstep.datasets.threads import in_threads

# A gather has a fixed cost, so small batches are gathered many at a time.
_GATHER_BYTES = 4 << 20
_GATHER_MICRO_BATCHES = 64
# From one block that cost is small, and less than that of the fresh pages which malloc takes for a larger gather.
_CHEAP_GATHER_BYTES = 1 << 20


class MicroBatch(NamedTuple):
    number: int
    rows: int
    columns: Any
    padding: str | None
    """What shows that it is padded, if anything does."""


class Share(NamedTuple):
    """One worker's part of a step."""

    batch_rows: int
    micro_batches: list[MicroBatch]


class Seat(NamedTuple):
    """A worker's place in the run."""

    micro_batch: int
    rank: int
    workers: int


class Supply(Protocol):
    """Where a worker's rows come from."""

    resident: Mapping[str, Sequence[Block]]
    """The blocks of each data set that is not streamed."""
    processes: spreading.Processes

    def read(self, split: Split, rows: np.ndarray, epoch: int) -> list[Block]:
        """Ascending rows of one that is. It is called from threads."""


class Here(Supply):
    """The `Supply` of a run in the caller's process."""

    def __init__(
        self, splits: Mapping[str, Split], device: torch.device | None = None, known: Mapping[str, Any] = {}
    ) -> None:
        """`known` has the blocks of data sets that were read before."""
        self.resident = {
            name: known.get(name) or scanning.read_whole(s.source) for name, s in splits.items() if not s.is_streamed
        }
        self.processes = Forks(device)

    def read(self, split: Split, rows: np.ndarray, epoch: int) -> list[Block]:
        return scanning.read_rows(split.source, rows, epoch)


class _Gather(NamedTuple):
    """Steps whose rows are gathered at once."""

    steps: list[tuple[int, Sequence[Cut]]]
    """The rows of the whole batch, and this rank's cuts of it."""
    draws: np.ndarray
    wanted: slice = slice(None)
    """Of the steps. A resumed run may start, and any run may end, in the middle."""


@dataclass
class _Window:
    epoch: int
    gathers: Iterable[_Gather]
    rows: np.ndarray | None = None
    """If it was read for this rank, the stored rows that it holds."""
    data: Resident | None = None
    padding: str | None = None


def open_feeds(
    splits: Mapping[str, Split], supply: Supply, seat: Seat, seed: int, device: torch.device
) -> dict[str, Feed]:
    """A column that is padded in one data set has its lengths in all."""
    resident = {name: Resident(blocks) for name, blocks in supply.resident.items()}
    sequences = {name: set(split.source.sequences) for name, split in splits.items()}
    for name, data in resident.items():
        sequences[name] = {column for column, kind in data.kinds.items() if kind.is_sequence}
    pads: dict[str, float | None] = {c: None for n, s in splits.items() for c in sequences[n] | s.source.sequences}
    for split in splits.values():
        pads |= split.live.pads
    return {
        name: Feed(split, resident.get(name), supply, seat, pads, sequences[name], seed, device)
        for name, split in splits.items()
    }


class Feed:
    """Cuts a data set into the micro-batches of one rank."""

    def __init__(
        self,
        split: Split,
        resident: Resident | None,
        supply: Supply,
        seat: Seat,
        pads: batches.Pads,
        sequences: set[str],
        seed: int,
        device: torch.device,
    ) -> None:
        self._split, self._resident, self._read, self._seat, self._device = split, resident, supply.read, seat, device
        self.pads = {**pads, **split.live.pads}
        self._padding = split.padding or next(map(batches.describe_padding, sorted(sequences)), None)
        if resident and not self._padding:
            self._padding = batches.own_padding(resident.blocks)
        self._on_card: OnCard | None = None
        self._spreader, self._per_task, self._work_gathers = None, 1, False
        if split.live.functions(split.name) or split.live.collate:
            self._work_gathers = bool(resident) and supply.processes.local  # Forks have the rows already.
            work = live.Work(split.live, self.pads, split.name, seed, resident if self._work_gathers else None)
            self._spreader = spreading.Spreader(work, supply.processes)
        self.cut_into(seat.micro_batch)

    def cut_into(self, micro_batch: int) -> None:
        """Make micro-batches of so many rows from now on."""
        self._seat, size = self._seat._replace(micro_batch=micro_batch), self._split.source.row_bytes * micro_batch
        count = min(_GATHER_MICRO_BATCHES, _GATHER_BYTES // size)
        self._per_gather = self._most_per_task = max(1, count)
        if self._spreader:
            self._per_gather = 1  # They are put together by how long the functions take, and how much they give.
        elif self._device.type == "cpu" and self._resident and len(self._resident.blocks) == 1:
            self._per_gather = max(1, min(count, _CHEAP_GATHER_BYTES // size))

    @property
    def shapes_vary(self) -> bool:
        """Whether two micro-batches of as many rows may differ in shape."""
        return bool(self.pads or self._split.live.collate not in (None, default_collate))

    def keep_on_card(self, room: int) -> int:
        """Put the rows there if they are resident, need no function, and fit so many bytes. Gives those it took."""
        needs = OnCard.needs(self._resident, self.pads) if self._resident and not self._spreader else {}
        if not self._resident or not needs or sum(needs.values()) > room:
            return 0
        self._on_card = OnCard(self._resident, list(needs), self._device)
        return sum(needs.values())

    def steps(self, order: Order, first: int, end: int) -> Generator[Share]:
        """This rank's share of the steps from `first` up to `end`."""
        return self._shares(self._training_windows(order, first, end))

    def once(self, micro_batch: int | None = None) -> Generator[MicroBatch]:
        """This rank's share of one pass in stored order. Each row goes to exactly one rank."""
        seat = self._seat._replace(micro_batch=micro_batch or self._seat.micro_batch)
        with closing(self._shares(self._evaluation_windows(seat))) as shares:
            for part in shares:
                yield from part.micro_batches

    def close(self) -> None:
        self._on_card = None
        if self._spreader:
            self._spreader.close()

    def _training_windows(self, order: Order, first: int, end: int) -> Iterator[_Window]:
        size, per_epoch = order.batch_size, order.steps_per_epoch
        stride = max(1, self._per_gather // max(1, len(share(size, *self._seat))))

        def gathers(rows: np.ndarray, skip: int, count: int) -> Iterator[_Gather]:
            # They start at fixed steps, so that a resumed run lays its batches out in memory as before.
            for start in range(skip - skip % stride, min(count, -(-len(rows) // size)), stride):
                own = rows[start * size : (start + stride) * size]
                batches = [own[at : at + size] for at in range(0, len(own), size)]
                steps = [(len(batch), share(len(batch), *self._seat)) for batch in batches]
                draws = [b[cuts[0].start : cuts[-1].stop] for b, (_, cuts) in zip(batches, steps, strict=True) if cuts]
                yield _Gather(
                    list(steps), np.concatenate([own[:0], *draws]), slice(max(0, skip - start), count - start)
                )

        for epoch in range(first // per_epoch, order.epochs_in(end)):
            for start, rows in order.windows(epoch, max(0, first - epoch * per_epoch)):
                if (start := start + epoch * per_epoch) >= end:
                    return
                yield _Window(epoch, gathers(rows, max(0, first - start), end - start))

    def _evaluation_windows(self, seat: Seat) -> Iterator[_Window]:
        split, (micro_batch, _, workers) = self._split, seat
        numbers = dealt(split.source.rows, *seat)
        per_window = max(1, (split.window or split.source.rows) // workers // micro_batch)
        for at in range(0, len(numbers), per_window):
            own = cut(split.source.rows, micro_batch, numbers[at : at + per_window])
            runs = [own[start : start + self._per_gather] for start in range(0, len(own), self._per_gather)]
            yield _Window(0, [_Gather([(0, run)], np.arange(run[0].start, run[-1].stop)) for run in runs])

    def _load(self, window: _Window) -> _Window:
        window.gathers = list(window.gathers)
        drawn = np.sort(np.concatenate([gather.draws for gather in window.gathers]) % self._split.source.rows)
        window.rows = drawn[np.diff(drawn, prepend=-1) > 0]
        if len(window.rows):
            window.data = Resident(self._read(self._split, window.rows, window.epoch))
            window.padding = batches.own_padding(window.data.blocks)
        return window

    def _gathered(self, windows: Iterator[_Window]) -> Iterator[tuple[_Gather, int, Any, str | None]]:
        pin = self._device.type == "cuda" and not self._spreader
        for window in windows if self._resident else in_threads(self._load, windows, 1):
            for gather in self._together(window.gathers) if self._spreader else window.gathers:
                rows, data = gather.draws % self._split.source.rows, self._on_card or self._resident or window.data
                rows = rows if window.rows is None else np.searchsorted(window.rows, rows)
                columns = data.take(rows, pin) if data and len(rows) and not self._work_gathers else None
                yield gather, window.epoch, columns, self._padding or window.padding
            window.data = data = None  # Freed before the one after the next is read.

    def _together(self, gathers: Iterable[_Gather]) -> Iterator[_Gather]:
        rest = iter(gathers)
        while some := list(islice(rest, self._per_task)):
            yield _Gather([step for one in some for step in one.steps], np.concatenate([one.draws for one in some]))

    def _shares(self, windows: Iterator[_Window]) -> Generator[Share]:
        for gather, made in self._by_function(windows) if self._spreader else self._as_stored(windows):
            if self._split.live.any_case:
                made = [(AnyCase(batch) if type(batch) is dict else batch, padding) for batch, padding in made]
            pairs = iter(made)
            shares = [
                Share(rows, [MicroBatch(one.number, one.stop - one.start, *next(pairs)) for one in cuts])
                for rows, cuts in gather.steps
            ]
            yield from shares[gather.wanted]

    def _as_stored(self, windows: Iterator[_Window]) -> Iterator[tuple[_Gather, list[tuple[Any, str | None]]]]:
        for gather, _, columns, padding in self._gathered(windows):
            made = batches.cut_up(columns, _sizes(gather), self.pads, self._device) if columns else []
            yield gather, [(batch, padding) for batch in made]

    def _by_function(self, windows: Iterator[_Window]) -> Iterator[tuple[_Gather, list[tuple[Any, str | None]]]]:
        assert self._spreader
        sent: deque[_Gather] = deque()

        def tasks() -> Iterator[live.Task]:
            for gather, epoch, columns, _ in self._gathered(windows):
                sent.append(gather)
                yield live.Task(columns and as_block(columns), gather.draws, epoch, _sizes(gather))

        for made, load in self._spreader.map(tasks()):
            self._per_task = max(1, min(int(len(sent[0].steps) / load), 2 * self._per_task, self._most_per_task))
            moved = [(batches.to_device(batch, self._device), self._split.padding or why) for batch, why in made]
            yield sent.popleft(), moved


def _sizes(gather: _Gather) -> list[int]:
    return [one.stop - one.start for _, cuts in gather.steps for one in cuts]
