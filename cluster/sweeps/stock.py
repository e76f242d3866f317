"""Data that was built and read once, for all the trials that agree in the fields that building it read."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import psutil

from lockstep.datasets import generators, identity
from lockstep.datasets.splits import make_readable, pipeline_of
from lockstep.trainers import provenance
from lockstep.trainers.options import Options
from lockstep.trainers.preparation import check_monitor, prepare
from lockstep.trainers.sweeps.isolation import with_changes
from lockstep.trainers.sweeps.watching import EVERYTHING, watching
from lockstep.trainers.trainer import Trainer

_MOST_STOCKS = 32
_SHARE_OF_MEMORY = 0.25


class Stock:
    """What one call of `build_data` came to."""

    def __init__(self, number: int, given: Trainer, options: Options, all_reads: set[str]) -> None:
        """What it reads is added to `all_reads`, even if it fails."""
        self.number, self._before = number, dict(vars(given))
        places = {name: place for place, name in enumerate([*self._before, EVERYTHING])}
        with mmap.mmap(-1, len(places)) as flags:  # Shared with the forks that run functions of the data.

            def read(name: str) -> None:
                if name in places:
                    flags[places[name]] = 1
                    all_reads.add(name)

            @contextmanager
            def watch(trainer: Trainer) -> Iterator[None]:
                states = generators.states()
                with watching(trainer, read):
                    yield
                if generators.states() != states:
                    read("seed")

            self.built, splits, built = prepare(with_changes(given, {}), needs=("build_model", "step"), watch=watch)
            self.reads = {name for name, place in places.items() if flags[place]}
        all_reads |= self.reads
        check_monitor(self.built, list(splits))
        self._set = set(built.attributes)
        self.record = provenance.describe(self.built, options, splits, built)
        self.splits = make_readable(splits)
        self.is_for_one_start = bool(pipeline_of(splits))
        """A pipeline serves the epochs of one run."""
        self.keys = {
            name: split.source.key()
            for name, split in self.splits.items()
            if split.source.repeatable and not split.source.in_memory and not split.is_streamed
        }
        """Of the sets that another stock may have read already."""
        self.size = sum(s.source.rows * s.source.row_bytes for s in self.splits.values() if not s.is_streamed)
        self.held: dict[str, Any] = {}
        """The blocks of each set that stays in memory."""
        self.supply: Any = None
        """Those and all else that a lane needs to get rows."""

    def changes(self, trainer: Trainer) -> dict[str, Any]:
        """What turns `built` into a trial's Trainer."""
        return {name: vars(trainer)[name] for name in self._differences(trainer) - self._set}

    def suits(self, trainer: Trainer) -> bool:
        differences = self._differences(trainer)
        return not (differences and (EVERYTHING in self.reads or differences & self.reads))

    def remark(self, swept: set[str]) -> str | None:
        """Why trials do not all share it, if they do not."""
        if EVERYTHING in self.reads:
            return "The data is built for each trial, and none is packed, since it uses the Trainer as a whole."
        return (
            f"The data is built for each value of {' and '.join(read)}."
            if (read := sorted(swept & self.reads))
            else None
        )

    def _differences(self, trainer: Trainer) -> set[str]:
        return {name for name, value in vars(trainer).items() if not same(value, self._before.get(name, self))}


class Shelf:
    """The stocks of a sweep. The least recently used go when they take too much memory."""

    def __init__(self, options: Options, preparing: Callable[[], AbstractContextManager[Any]]) -> None:
        self._options, self._preparing = options, preparing
        self._kept: list[Stock] = []
        self._numbers = count()
        self.by_number: WeakValueDictionary[int, Stock] = WeakValueDictionary()
        self.reads: set[str] = set()
        """The attributes that any `build_data` has read."""

    def stock_for(self, trainer: Trainer) -> Stock:
        if stock := next((stock for stock in reversed(self._kept) if stock.suits(trainer)), None):
            self._kept.remove(stock)
        else:
            with self._preparing():
                stock = Stock(next(self._numbers), trainer, self._options, self.reads)
            self.by_number[stock.number] = stock
            known = {key: s.held[name] for s in self._kept for name, key in s.keys.items() if name in s.held}
            stock.held = {name: known[key] for name, key in stock.keys.items() if key in known}
        self._kept.append(stock)
        room = psutil.virtual_memory().total * _SHARE_OF_MEMORY if len(self._kept) > 1 else float("inf")
        while len(self._kept) > 1 and (len(self._kept) > _MOST_STOCKS or sum(s.size for s in self._kept) > room):
            del self._kept[0]
        return stock

    def use_up(self, stock: Stock) -> None:
        self._kept.remove(stock)


def same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other) or isinstance(one, int | float | str):
        return one is other or (type(one) is type(other) and one == other)
    return (digest := identity.digest(one)) is not None and digest == identity.digest(other)
