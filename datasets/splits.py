"""Checks what `build_data` returned, and settles how each data set is held and drawn."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from lockstep.datasets import cache, mapping, ragged, scanning
from lockstep.datasets.columns import Block
from lockstep.datasets.data import Data
from lockstep.datasets.errors import Refused
from lockstep.datasets.live import Live
from lockstep.datasets.order import CHUNKS, Order
from lockstep.datasets.pipeline import Pipeline
from lockstep.datasets.reading import adopt
from lockstep.datasets.rows import PART, values_of
from lockstep.datasets.source import Source, checksum
from lockstep.datasets.spool import spooled
from lockstep.datasets.views import Outline

WINDOW_BYTES = 2 << 30
_ORDER_BYTES_A_ROW = 32


@dataclass(frozen=True, eq=False)
class Split:
    """A data set as a run uses it."""

    name: str
    source: Source
    live: Live
    window: int | None
    """None if all rows are in one."""
    window_is_given: bool
    padding: str | None = None
    skipped: int = 0
    rows: int = 0
    """Of an epoch."""
    weights: np.ndarray | None = None
    lengths: np.ndarray | None = None
    shuffled: bool = True
    drop_last: bool = False

    @property
    def is_streamed(self) -> bool:
        """Otherwise it is read once, and stays in memory."""
        return bool((self.source.pipeline and self.name == "train") or (self.window and not self.source.in_memory))

    def order(self, batch_size: int, seed: int) -> Order:
        if self.drop_last and self.rows < batch_size:
            raise Refused(f"drop_last leaves no batch of {batch_size} from {self.rows} rows. Lower batch_size.")
        return Order(
            self.rows, batch_size, seed, self.window, self.weights, self.lengths, self.shuffled, self.drop_last
        )

    def describe(self) -> dict[str, Any]:
        """Its entry in run.json."""
        fingerprint = self.source.fingerprint() if self.source.repeatable else "unchecked"
        if self.weights is not None or self.lengths is not None:
            fingerprint = checksum(fingerprint, self.rows, self.weights, self.lengths)
        if self.drop_last or not self.shuffled:
            fingerprint = checksum(fingerprint, self.shuffled, self.drop_last)
        return {"rows": self.source.rows, "fingerprint": fingerprint, "window": self.window, "skipped": self.skipped}


def as_sets(data: Any) -> dict[str, Data]:
    """What `build_data` returned, by name: "train", and the sets to evaluate on."""
    if not isinstance(data, Mapping) or "train" not in data:
        found = f"the keys {list(data)}" if isinstance(data, Mapping) else f"a {type(data).__name__}"
        raise Refused(f'build_data returned {found}. Return {{"train": ..., "val": ...}}.')
    sets = {name: as_set(name, value) for name, value in data.items()}
    for own in sets.values():
        scanning.check_faults(own.source)
    return sets


def without_rows(split: Split) -> Split:
    """For a worker, which gets its rows through the object store."""
    return replace(split, source=Outline(split.source))


def pipeline_of(splits: Mapping[str, Split]) -> Pipeline | None:
    """What makes the training rows afresh for each epoch, if anything does."""
    return splits["train"].source.pipeline if "train" in splits else None


def serving(splits: Mapping[str, Split], epochs: int) -> AbstractContextManager[None]:
    """Within this, training rows that are made afresh for each epoch can be read."""
    pipeline = pipeline_of(splits)
    return pipeline.serving(epochs) if pipeline else nullcontext()


def make_readable(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Refuse what does not fit in memory, and rewrite files that cannot be read a chunk at a time."""
    held = sum(
        min(split.source.rows, 2 * (split.window or split.source.rows)) * split.source.row_bytes
        for split in splits.values()
        if not split.source.in_memory
    )
    check_memory(held, "The data's windows", "Give ls.read a smaller window=, or fewer columns=.")
    return {name: _rewritten(split) if split.is_streamed else split for name, split in splits.items()}


def check_memory(size: int, what: str, way_out: str) -> None:
    """Refuse to hold more than half of this machine's memory."""
    memory = psutil.virtual_memory().total
    if size > memory / 2:
        raise Refused(
            f"{what} take about {size / 1e9:.1f} GB in memory, and the limit is half of this machine's "
            f"{memory / 1e9:.1f} GB. {way_out}"
        )


def as_set(name: Any, value: Any) -> Data:
    """A number stands for so many samples that `step` makes itself."""
    if not isinstance(name, str) or "/" in name:
        raise Refused(f"build_data named a data set {name!r}. Use a string with no '/'.")
    data = adopt({"index": np.arange(value)} if type(value) is int else value, f"the {name!r} data")
    if not len(data):
        bad = f": all {data.skipped} are bad. Leave skip_bad out to see why."
        advice = ". Check its files or arrays, and any .filter."
        raise Refused(f"The {name!r} data has no rows{bad if data.skipped else advice}")
    return data


def as_split(name: str, data: Data, window_bytes: int | None = None) -> Split:
    """`window_bytes` decides the window of a data set that was given none."""
    source, sampling = data.source, data.sampling
    scanning.check_faults(source)
    fit = max(1, (window_bytes or WINDOW_BYTES) // (source.row_bytes + _ORDER_BYTES_A_ROW))
    default = source.rows if source.in_memory else fit
    window = data.window or default
    split = Split(
        name, source, data.live, window if window < source.rows else None, bool(data.window), data.padding, data.skipped
    )
    if name != "train":
        if PART in source.names and not data.live.evaluation:
            split = replace(split, source=source.select(data.columns))
        return replace(split, rows=source.rows)
    weights, lengths = data.weights(), None
    if weights is not None and not weights.any():
        raise Refused("Every row of the 'train' data has the weight 0.")
    if column := sampling.by_length:
        found = mapping.mapped(source.select([column]), _lengths, "memory" if source.in_memory else "disk", 4096)
        lengths = scanning.column(found, "length")
    if not sampling.shuffled and (weights is not None or lengths is not None):
        raise Refused("The 'train' data is to stay in order, so its rows cannot also be drawn, mixed or grouped.")
    split = replace(split, shuffled=sampling.shuffled, drop_last=sampling.drop_last)
    return replace(split, rows=sampling.rows or source.rows, weights=weights, lengths=lengths)


def _lengths(block: Block, first: int) -> Block:
    [(name, column)] = block.items()
    if ragged.is_ragged(column) or (isinstance(column, np.ndarray) and column.ndim > 1):
        return {"length": ragged.parts(column)[1][:, 0].astype(np.int32)}
    try:
        return {"length": np.array([len(value) for value in values_of(column)], np.int32)}
    except TypeError:
        raise Refused(f"The rows of {name!r} have no length to group them by.") from None


def _rewritten(split: Split) -> Split:
    source, window = split.source, split.window or split.source.rows
    # A chunk costs a part more than it holds, on average. Evaluation reads in order, a window at a time.
    most = max(1, window // (CHUNKS if split.name == "train" else 1) // 4)
    if source.shapes_known and (source.edges is None or np.diff(source.edges).max() <= most):
        return split

    def produce(_: Any) -> Any:
        cache.check_room(source.rows * source.row_bytes)
        return scanning.scan(source)

    batch_rows = None if cache.is_on_disk() else most
    return replace(split, source=spooled(f"rewritten {source.key()} {batch_rows}", produce, batch_rows))
