"""Few-shot episodes, drawn from a labelled data set."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.datasets import batches, scanning
from lockstep.datasets.arrays import Arrays
from lockstep.datasets.data import Data
from lockstep.datasets.errors import Refused
from lockstep.datasets.live import INDEX, Chain, Item, Live
from lockstep.datasets.order import random_state
from lockstep.datasets.resident import Resident, as_block
from lockstep.datasets.rows import rows_of
from lockstep.datasets.splits import check_memory
from lockstep.datasets.views import Converted


class Task(NamedTuple):
    """What an episode is made of. The columns are names or, in rows that are tuples, places."""

    ways: int
    shots: int
    queries: int
    input: str | int
    label: str | int


def episodes(split: str, data: Data, task: Task, count: int) -> Data:
    """A data set whose rows are episodes. Those of "train" are drawn afresh each epoch, and the others never change."""
    numbers = Converted(Arrays({INDEX: np.arange(count)}), {}, (data.source.fingerprint(), task))
    numbers.repeatable = data.source.repeatable
    drawn = _Episodes(split, data, task)
    load = (Item(drawn),)
    return Data(numbers, skipped=data.skipped, live=Live(load, load, drawn.collate))


def first_row(data: Data) -> Any:
    """As it is in evaluation."""
    return Chain(data.live.evaluation)(rows_of(next(data.source.read(np.arange(1))))[0])


class _Episodes:
    def __init__(self, split: str, data: Data, task: Task) -> None:
        self._split, self._task = split, task
        self._functions = data.live.functions(split)
        check_memory(len(data) * data.source.row_bytes, "Episodes are drawn from all rows, which", "Use fewer rows.")
        self._rows = Resident(scanning.read_whole(data.source))
        if data.live.evaluation:
            load = Chain(data.live.evaluation)
            labels = np.array([load(row)[task.label] for block in self._rows.blocks for row in rows_of(block)])
        else:
            labels = scanning.column(
                data.source, list(data.source.names)[task.label] if isinstance(task.label, int) else task.label
            )
        by_label = np.argsort(labels, kind="stable")
        classes = np.split(by_label, np.unique(labels[by_label], return_index=True)[1][1:])
        each = task.shots + task.queries
        if small := [rows for rows in classes if len(rows) < each]:
            raise Refused(
                f"{len(small)} of the {len(classes)} classes of the {split!r} data have fewer rows than shots + "
                f"queries = {each}: the class of row {small[0][0]} has {len(small[0])}. Lower those, or use .filter."
            )
        if len(classes) < task.ways:
            raise Refused(f"ways={task.ways} needs as many classes, and the {split!r} data has {len(classes)}.")
        self._classes = [rows.tolist() for rows in classes]

    def __getitem__(self, number: int) -> dict[str, Any]:
        ways, shots, queries = self._task[:3]
        # In training, NumPy's global generator has been seeded for this episode of this epoch.
        random: Any = np.random if self._split == "train" else random_state(0, "episode", number)
        chances = iter(random.random_sample(ways * (1 + 2 * (shots + queries))).tolist())
        # A class's label is its place in the draw. Its rows are drawn together, so none is both support and query.
        classes = [self._classes[place] for place in _some(len(self._classes), ways, chances)]
        drawn = [[rows[place] for place in _some(len(rows), shots + queries, chances)] for rows in classes]
        episode: dict[str, Any] = {}
        for part, first, count in (("support", 0, shots), ("query", shots, queries)):
            # Shuffled, so that a row's place does not give its label away.
            places = [divmod(place, count) for place in _some(ways * count, ways * count, chances)]
            rows = [drawn[label][first + place] for label, place in places]
            episode[part] = self._inputs(rows) if self._functions else rows
            episode[f"{part}_labels"] = [label for label, _ in places]
        return episode

    def collate(self, episodes: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        """Rows that no function changes are gathered only now, all at once."""
        batch = {}
        for part in ("support", "query"):
            own = [episode[part] for episode in episodes]
            batch[part] = torch.stack(own) if self._functions else self._inputs(own).unflatten(0, (len(own), -1))
            batch[f"{part}_labels"] = torch.from_numpy(np.array([episode[f"{part}_labels"] for episode in episodes]))
        return batch

    def _inputs(self, rows: list[Any]) -> torch.Tensor:
        gathered, column = self._rows.take(np.array(rows).reshape(-1)), self._task.input
        if self._functions or not isinstance(gathered.get(str(column)), torch.Tensor):
            made = map(Chain(self._functions), rows_of(as_block(gathered), copy=False))
            gathered = batches.collate([{str(column): row[column]} for row in made], {})
        if not isinstance(inputs := gathered[str(column)], torch.Tensor):
            raise Refused(f"Episodes need numbers in {column!r}, which holds {type(inputs[0]).__name__}. Use .map.")
        return inputs


def _some(size: int, count: int, chances: Iterator[float]) -> list[int]:
    """Different numbers below `size`, in random order: the start of a Fisher-Yates shuffle."""
    moved: dict[int, int] = {}
    for place in range(count):
        other = place + int(next(chances) * (size - place))
        moved[place], moved[other] = moved.get(other, other), moved.get(place, place)
    return [moved[place] for place in range(count)]
