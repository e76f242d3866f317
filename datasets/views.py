"""Sources made of other sources, with nothing stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from lockstep.datasets.columns import Block, Column
from lockstep.datasets.source import Source, by_part, checksum

_INHERITED = ("rows", "names", "row_bytes", "edges", "shapes_known", "sequences", "faults", "pipeline")
_TRUE_IF_ANY = ("local", "decodes")
_TRUE_IF_ALL = ("in_memory", "repeatable")


class View(Source):
    """Like its parent in all that a subclass does not change."""

    def __init__(self, parent: Source, *change: Any) -> None:
        self._parent, self._change = parent, checksum(*change)
        vars(self).update({name: getattr(parent, name) for name in _INHERITED + _TRUE_IF_ANY + _TRUE_IF_ALL})

    def fingerprint(self) -> str:
        return checksum(self._parent.fingerprint(), self._change)

    def key(self) -> str:
        return f"{self._parent.key()} {self._change}"

    def select(self, names: Sequence[str]) -> Self:
        selected = super().select(names)
        selected._parent = self._parent.select(names)
        selected.row_bytes, selected.decodes = selected._parent.row_bytes, selected._parent.decodes
        return selected


class Outline(View):
    """All that is known of a source, but for how to read it."""

    def __init__(self, parent: Source) -> None:
        super().__init__(parent)
        del self._parent

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        raise NotImplementedError


class Subset(View):
    """Some rows, in their stored order."""

    def __init__(self, parent: Source, rows: np.ndarray) -> None:
        super().__init__(parent, rows)
        self._rows, self.rows = rows, len(rows)
        if parent.edges is not None:
            self.edges = np.unique(np.searchsorted(rows, parent.edges))

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        return self._parent.read(self._rows[rows], epoch)


class Converted(View):
    """With cheap functions applied to whole columns as they are read. `change` says what they do.

    `fitted` is what they took from other data. It is not in the fingerprint, which that data's own covers.
    """

    def __init__(
        self, parent: Source, functions: Mapping[str, Callable[[Column], Column]], change: Any, fitted: Any = None
    ) -> None:
        super().__init__(parent, change)
        self._functions, self._fitted = functions, checksum(fitted)

    def key(self) -> str:
        return f"{super().key()} {self._fitted}"

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        for block in self._parent.read(rows, epoch):
            yield block | {name: function(block[name]) for name, function in self._functions.items() if name in block}


class Joined(Source):
    """Sources with the same columns, end to end."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self.starts = np.cumsum([0, *(part.rows for part in parts)])
        self.rows, self.names = int(self.starts[-1]), parts[0].names
        self.row_bytes = max(part.row_bytes for part in parts)
        self.sequences = frozenset().union(*(part.sequences for part in parts))
        self.faults = {name: fault for part in parts for name, fault in part.faults.items()}
        self.shapes_known = all(part.shapes_known for part in parts)
        vars(self).update({name: any(getattr(part, name) for part in parts) for name in _TRUE_IF_ANY})
        vars(self).update({name: all(getattr(part, name) for part in parts) for name in _TRUE_IF_ALL})
        if any(part.edges is not None for part in parts):
            edges = [np.arange(part.rows + 1) if part.edges is None else part.edges for part in parts]
            self.edges = np.unique(np.concatenate([e + start for e, start in zip(edges, self.starts, strict=False)]))

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        for number, own in by_part(self.starts, rows):
            yield from self._parts[number].read(own, epoch)

    def fingerprint(self) -> str:
        return checksum([part.fingerprint() for part in self._parts])

    def key(self) -> str:
        return str([part.key() for part in self._parts])

    def select(self, names: Sequence[str]) -> Self:
        return type(self)([part.select(names) for part in self._parts])
