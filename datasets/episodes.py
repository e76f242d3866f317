"""Few-shot episodes, drawn from a labelled data set."""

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
    load = (Item(_Episodes(split, data, task)),)
    return Data(numbers, skipped=data.skipped, live=Live(load, load))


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
        self._classes = classes

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        ways, shots, queries = self._task[:3]
        # In training, NumPy's global generator has been seeded for this episode of this epoch.
        random: Any = np.random if self._split == "train" else random_state(0, "episode", number)
        # A class's label is its place in the draw. Its rows are drawn together, so none is both support and query.
        drawn = np.stack(
            [_some(self._classes[c], shots + queries, random) for c in _some(len(self._classes), ways, random)]
        )
        # Shuffled, so that a row's place does not give its label away.
        support, query = random.permutation(ways * shots), random.permutation(ways * queries)
        inputs = self._inputs(np.concatenate([drawn[:, :shots].ravel()[support], drawn[:, shots:].ravel()[query]]))
        return {
            "support": inputs[: len(support)],
            "support_labels": torch.from_numpy(support // shots),
            "query": inputs[len(support) :],
            "query_labels": torch.from_numpy(query // queries),
        }

    def _inputs(self, rows: np.ndarray) -> torch.Tensor:
        gathered, column = self._rows.take(rows), self._task.input
        if self._functions or not isinstance(gathered.get(str(column)), torch.Tensor):
            made = map(Chain(self._functions), rows_of(as_block(gathered), copy=False))
            gathered = batches.collate([{str(column): row[column]} for row in made], {})
        if not isinstance(inputs := gathered[str(column)], torch.Tensor):
            raise Refused(f"Episodes need numbers in {column!r}, which holds {type(inputs[0]).__name__}. Use .map.")
        return inputs


def _some(among: np.ndarray | int, count: int, random: Any) -> np.ndarray:
    """Different ones, in random order. `choice` would shuffle them all."""
    size = among if isinstance(among, int) else len(among)
    places = random.permutation(size)[:count] if size < 2 * count**2 else random.randint(size, size=count)
    while len(set(places.tolist())) < count:
        places = random.randint(size, size=count)
    return np.asarray(places if isinstance(among, int) else among[places])
