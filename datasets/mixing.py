"""`ls.mix`: several data sets as one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from lockstep.datasets import columns
from lockstep.datasets.columns import Block
from lockstep.datasets.data import Data, Sampling, check_count
from lockstep.datasets.errors import Refused
from lockstep.datasets.fitted import with_classes
from lockstep.datasets.live import ByPart, Chain, RowFunction
from lockstep.datasets.reading import adopt
from lockstep.datasets.rows import PART
from lockstep.datasets.source import Source
from lockstep.datasets.views import Joined, View


def mix(parts: Sequence[Any], weights: Sequence[float] | None = None, *, rows: int | None = None) -> Data:
    """Data sets with the same columns, end to end.

    With `weights`, each has that share of a training epoch, which has `rows` or as many as all have together.
    """
    if not isinstance(parts, list | tuple) or not parts:
        raise Refused("ls.mix takes a list of data sets, like ls.mix([a, b], [0.7, 0.3]).")
    if rows is not None:
        check_count(rows, "rows")
    sets = [adopt(part, f"part {number} of the mix") for number, part in enumerate(parts)]
    classes: dict[str, list[str]] = {}
    for part in sets:
        for column, names in part.classes.items():
            classes[column] = list(dict.fromkeys([*classes.get(column, ()), *names]))
    sets = [with_classes(part, classes, f"part {number} of the mix") for number, part in enumerate(sets)]
    first = sets[0]
    for number, part in enumerate(sets):
        if not len(part):
            raise Refused(f"Part {number} of the mix has no rows.")
        if (
            set(part.source.names) - {PART} != set(first.source.names) - {PART}
            or part.live.collate != first.live.collate
        ):
            raise Refused(
                f"Part {number} of the mix has the columns {part.columns}, and part 0 has {first.columns}. They need "
                "the same, and the same .collate: use .select or .map, and .cache() on a torch Dataset among others."
            )
        if part.sampling.drop_last or not part.sampling.shuffled:
            raise Refused(f"Part {number} of the mix has .in_order or .drop_last. Call them on the mix.")
        if part.source.pipeline:
            raise Refused(f"Part {number} of the mix is made afresh each epoch. Call .cache() on it.")

    sources = [part.source for part in sets]
    live = replace(first.live, pads={name: value for part in sets for name, value in part.live.pads.items()})
    if any((part.live.training, part.live.evaluation) != (live.training, live.evaluation) for part in sets):
        training, evaluation = ([_chains(part, split) for part in sets] for split in ("train", "val"))
        sources = [_Numbered(source, sum(map(len, training[:number]))) for number, source in enumerate(sources)]
        live = replace(live, training=_by_part(training), evaluation=_by_part(evaluation))
    if rows is None and any(part.sampling.rows for part in sets):
        rows = sum(part.sampling.rows or len(part) for part in sets)
    by_length = next(filter(None, (part.sampling.by_length for part in sets)), None)
    return Data(
        Joined(sources),
        min(filter(None, (part.window for part in sets)), default=None),
        classes,
        sum(part.skipped for part in sets),
        live,
        Sampling(_row_weights(sets, weights, rows), None, rows, by_length, weights is not None),
        {name: missing for part in sets for name, missing in part.scaled.items()},
        {name: coding for part in sets for name, coding in part.coded.items()},
        next(filter(None, (part.padding for part in sets)), None),
        any(part.mapped for part in sets),
    )


def _chains(part: Data, split: str) -> list[Chain]:
    """The functions of a part or, if it is a mix itself, of each part of that."""
    functions, first = part.live.functions(split), part.live.training[:1]
    if not (first and isinstance(first[0], ByPart)):
        return [Chain(functions)]
    own = functions[0] if functions and isinstance(functions[0], ByPart) else None
    chains = own.chains if own else [Chain(())] * len(first[0].chains)
    return [Chain(chain.functions + functions[bool(own) :]) for chain in chains]


def _by_part(chains: list[list[Chain]]) -> tuple[RowFunction, ...]:
    flat = tuple(chain for own in chains for chain in own)
    return (ByPart(flat),) if any(chain.functions for chain in flat) else ()


def _row_weights(sets: list[Data], shares: Sequence[float] | None, rows: int | None) -> np.ndarray | None:
    own = [part.weights() for part in sets]
    if shares is None and rows is None and all(weights is None for weights in own):
        return None
    shares = [part.sampling.rows or len(part) for part in sets] if shares is None else list(shares)
    if (
        len(shares) != len(sets)
        or not all(isinstance(share, Real) and 0 <= share < np.inf for share in shares)
        or not any(shares)
    ):
        raise Refused(f"ls.mix needs a weight for each of its {len(sets)} parts, none below 0, and got {shares}.")
    filled = [np.ones(len(part)) if weights is None else weights for part, weights in zip(sets, own, strict=True)]
    return np.concatenate([w * (share / np.cumsum(w)[-1]) for w, share in zip(filled, shares, strict=True)])


class _Numbered(View):
    """With a column that says which part of the mix a row is from."""

    def __init__(self, parent: Source, number: int) -> None:
        super().__init__(parent, number)
        self._number = number
        self.names = list(dict.fromkeys([*parent.names, PART]))

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        for block in self._parent.read(rows, epoch):
            numbers = block.get(PART, np.zeros(columns.count_rows(block), np.int64)) + self._number
            yield block | {PART: numbers} if PART in self.names else block

    def select(self, names: Sequence[str]) -> Self:
        selected = super().select([name for name in names if name in self._parent.names])
        selected.names = list(names)
        return selected
