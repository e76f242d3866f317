"""A logged value over the steps, thinned to what a chart can show."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

BINS = 300
"""About one for each pixel and a half of a chart."""
_LARGEST = 1e100


@dataclass(frozen=True)
class Curve:
    """Arrays of one length, in the order in which they were logged."""

    step: np.ndarray
    epoch: np.ndarray
    time: np.ndarray
    value: np.ndarray
    trend: np.ndarray | None = None
    """Once it is thinned, the mean of each value's bin. The extremes alone would be a band that hides it."""

    def __len__(self) -> int:
        return len(self.value)

    def take(self, rows: np.ndarray) -> Curve:
        """By index or by mask."""
        trend = None if self.trend is None else self.trend[rows]
        return Curve(self.step[rows], self.epoch[rows], self.time[rows], self.value[rows], trend)

    def thinned(self, bins: int = BINS) -> Curve:
        """Both ends, and of each bin the lowest value, the highest, and the first that cannot be drawn."""
        if len(self) <= 2 * bins:
            return self
        width = -(-len(self) // bins)
        grid = np.pad(self.value, (0, -len(self) % width), "edge").reshape(-1, width)
        good, starts = drawable(grid), np.arange(len(grid)) * width
        picks = [
            starts + np.where(good, grid, np.inf).argmin(1),
            starts + np.where(good, grid, -np.inf).argmax(1),
            (starts + good.argmin(1))[~good.all(1)],
        ]
        rows = np.unique(np.concatenate([*picks, [0, len(self) - 1]]))
        values = self.value if self.trend is None else self.trend
        totals = np.add.reduceat(np.where(drawable(values), values, 0), starts)
        counts = np.add.reduceat(drawable(values), starts)
        return replace(self.take(rows), trend=(totals / np.where(counts, counts, np.nan))[rows // width])

    def without_repeats(self) -> Curve:
        """Where steps were taken again after a restart, only the later values."""
        return self.take(self.step <= np.minimum.accumulate(self.step[::-1])[::-1])


def drawable(values: np.ndarray) -> np.ndarray:
    """Which are finite, and small enough that the arithmetic of an axis stays finite too."""
    return np.abs(values) < _LARGEST


def curves_of(table: pa.Table) -> dict[tuple[str, str], Curve]:
    """A history's or a usage's curves by split and name, in the order in which they first appear."""
    if not len(table):
        return {}
    splits, names = (table[column].combine_chunks().dictionary_encode() for column in ("split", "name"))
    split_of, name_of = _numbers(splits.indices), _numbers(names.indices)
    keys = split_of.astype(np.int64) * len(names.dictionary) + name_of
    order = np.argsort(keys, kind="stable")
    groups = sorted(np.split(order, np.flatnonzero(np.diff(keys[order])) + 1), key=lambda rows: rows[0])
    whole = Curve(*(_numbers(table[column].combine_chunks()) for column in ("step", "epoch", "time", "value")))
    split_texts, name_texts = splits.dictionary.to_pylist(), names.dictionary.to_pylist()
    return {(split_texts[split_of[rows[0]]], name_texts[name_of[rows[0]]]): whole.take(rows) for rows in groups}


def _numbers(array: pa.Array) -> np.ndarray:
    """`to_numpy` would import pandas."""
    return np.from_dlpack(array)
