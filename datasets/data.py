"""A data set, and what users do with one."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
from torch.utils.data import default_collate

from lockstep.datasets import mapping, packing, partition, scanning
from lockstep.datasets.errors import Refused
from lockstep.datasets.live import Chain, Live
from lockstep.datasets.rows import values_of
from lockstep.datasets.source import Source
from lockstep.datasets.views import Subset


@dataclass(frozen=True, eq=False)
class Sampling:
    """How an epoch draws its rows. The weights that are given multiply."""

    weights: np.ndarray | None = None
    balance: str | None = None
    rows: int | None = None
    by_length: str | None = None
    has_shares: bool = False
    """Whether the weights give the parts of a mix their shares."""
    shuffled: bool = True
    drop_last: bool = False


@dataclass(frozen=True)
class Coding:
    """What `encode` was asked for one column."""

    unknown: str | None
    """The name that stands for values with no index of their own."""
    min_rows: int
    classes: list[Any] | None


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A data set. Each method gives a new one. docs/data.md and docs/transforms.md describe them."""

    source: Source
    window: int | None = None
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    """The class names of each column that holds indices of them."""
    skipped: int = 0
    """The rows that `skip_bad` left out."""
    live: Live = field(default_factory=Live)
    sampling: Sampling = field(default_factory=Sampling)
    scaled: Mapping[str, str | None] = field(default_factory=dict)
    """The columns to standardize, each with what becomes of its missing values."""
    coded: Mapping[str, Coding] = field(default_factory=dict)
    padding: str | None = None
    mapped: bool = False
    """Whether a function has seen the class indices, which can then no longer be changed."""

    def __len__(self) -> int:
        return self.source.rows

    def __repr__(self) -> str:
        return f"Data({len(self):,} rows, columns={self.columns})"

    @property
    def columns(self) -> list[str]:
        """The names of the stored columns."""
        return [name for name in self.source.names if not name.startswith("lockstep.")]

    def values(self, column: str) -> list[Any]:
        """One column of all rows as it is stored, before `standardize`, `encode` and `augment`."""
        self._check_stored("values")
        [name] = self._names([column], "values")
        found = [block[name] for block in scanning.scan(self.source.select([name]))]
        return [v for part in found for v in (part.tolist() if getattr(part, "ndim", 0) == 1 else values_of(part))]

    def select(self, *columns: str) -> Data:
        """Only these columns. Where the format allows, the others are never read."""
        if self.live.evaluation:
            raise self._needs_cache("select")
        self._check_before_augment("select")
        names = self._names(columns, "select")
        return self._with_source(self.source.select(names))

    def first(self, rows: int) -> Data:
        """At most so many rows, from the start."""
        check_count(rows, "rows")
        if self.sampling.has_shares:
            raise Refused(".first would upset the shares of this mix. Call it on each part before mixing.")
        return self._subset(np.arange(min(rows, len(self))))

    def map(
        self, function: Callable[[Any], Any], *, batch: int | None = None, cache: Literal["disk", "memory"] = "disk"
    ) -> Data:
        """Replace each row by what a deterministic function makes of it, now and once.

        With `batch`, the function takes a dict of columns of so many rows, and may return any number.
        """
        _check_function(function, "map")
        _check_cache(cache)
        self._check_unfinished("map")
        if batch is not None:
            check_count(batch, "batch")
        elif self.live.evaluation or self.source.pipeline:
            both = (*self.live.evaluation, function)
            return replace(self, live=replace(self.live, training=both, evaluation=both), mapped=True)
        self._check_stored("map with batch=")
        work = (mapping.OfBatches if batch else mapping.OfRows)(function, self.live.any_case)
        source = mapping.mapped(self.source, work, cache, batch)
        if source.rows != len(self) and self.sampling.weights is not None:
            raise Refused("This .map changes the number of rows, which have weights already. Call it before.")
        return replace(self._with_source(source), mapped=True)

    def filter(self, predicate: Callable[[Any], Any]) -> Data:
        """The rows for which a deterministic function is true. Its verdicts are cached."""
        _check_function(predicate, "filter")
        self._check_stored("filter")
        self._check_unfinished("filter")
        if self.sampling.has_shares:
            raise Refused(".filter would upset the shares of this mix. Filter each part before mixing.")
        verdicts = mapping.mapped(self.source, mapping.OfRows(mapping.Keeps(predicate), self.live.any_case))
        kept = np.flatnonzero(scanning.column(verdicts, mapping.KEEP)) if len(self) else np.empty(0, np.int64)
        return replace(self._subset(kept), mapped=True)

    def augment(self, function: Callable[[Any], Any]) -> Data:
        """Replace each training row, each epoch, with random numbers fixed by the seed, the epoch and the row."""
        _check_function(function, "augment")
        self._check_before_collate("augment")
        return replace(self, live=replace(self.live, training=(*self.live.training, function)))

    def cache(self, where: Literal["disk", "memory"] = "disk") -> Data:
        """Read and decode the rows once. Of a torch Dataset or a pipeline, every epoch then has this one pass."""
        _check_cache(where)
        loads = self.live.evaluation
        if self.live.training[: len(loads)] != loads:
            raise Refused("A mix of data sets with their own functions cannot be cached. Cache each before mixing.")
        for_now = "once" if where == "disk" else where
        if loads:
            work = mapping.OfRows(Chain(loads), self.live.any_case, needs_dict=False)
            source = mapping.mapped(self.source, work, for_now)
            source.repeatable = False
        else:
            source = mapping.mapped(self.source, mapping.as_it_is, where if self.source.repeatable else for_now)
        live = replace(self.live, training=self.live.training[len(loads) :], evaluation=())
        return replace(self._with_source(source), live=live)

    def collate(self, function: Callable[[list[Any]], Any]) -> Data:
        """Make each micro-batch with a function of the list of its rows."""
        _check_function(function, "collate")
        return replace(self, live=replace(self.live, collate=function))

    def pad(self, *columns: str, **values: float) -> Data:
        """Pad these columns in each micro-batch and give their lengths; by keyword, with that value."""
        pads = {**dict.fromkeys(columns), **values}
        if not self.live.training:
            pads = dict(zip(self._names(list(pads), "pad"), pads.values(), strict=True))
        if self.padding:
            raise Refused("Packed rows are padded already. To give the value, call .pad before .pack.")
        collate = None if self.live.collate is default_collate else self.live.collate
        return replace(self, live=replace(self.live, collate=collate, pads={**self.live.pads, **pads}))

    def pack(self, *columns: str, length: int, separator: int | None = None, drop_last: bool = False) -> Data:
        """Lay the sequences of these columns end to end, and cut rows of one length. Other columns are dropped."""
        check_count(length, "length")
        self._check_stored("pack")
        self._check_unfinished("pack")
        if self.sampling.weights is not None or self.sampling.balance or self.sampling.by_length:
            raise Refused(".pack makes new rows, so call it before rows are weighted, mixed or grouped.")
        names = self._names(columns, "pack")
        if self.padding:
            raise Refused("These rows are packed already, and their padding would be taken for tokens.")
        source = packing.packed(self.source, names, length, separator, drop_last, self.live.pads)
        unpadded = replace(self, live=replace(self.live, pads={}))
        return replace(
            unpadded._with_source(source), padding=None if drop_last else f"a short last row in {names[0]!r}"
        )

    def split(
        self, val: float | None = None, *, seed: int = 0, stratify: Any = None, group: Any = None, **shares: float
    ) -> dict[str, Data]:
        """Random parts by name, like `split(val=0.1)`, and the rest as "train".

        `stratify` and `group` are each a column's name, or an array with a value for each row.
        """
        shares = shares if val is None else {"val": val, **shares}
        if not all(isinstance(share, Real) for share in shares.values()):
            raise Refused(f"The shares {shares} are not numbers. Give parts of 1 by name, like split(val=0.1).")
        rest = 1 - sum(shares.values())
        if "train" not in shares:
            shares = {"train": rest, **shares}
        if len(shares) < 2 or min(shares.values()) <= 1e-9 or not math.isclose(sum(shares.values()), 1):
            raise Refused(f"The shares {shares} are not valid. Give parts of 1 by name, like split(val=0.1).")
        splits = self._deal(list(shares.values()), seed, stratify, group, "split")
        return {name: self._part(splits == number, name) for number, name in enumerate(shares)}

    def fold(self, index: int, of: int, *, seed: int = 0, stratify: Any = None, group: Any = None) -> dict[str, Data]:
        """Fold `index`, from 0, as "val", and the other folds as "train"."""
        if not (isinstance(of, int) and of > 1 and index in range(of)):
            raise Refused(f"fold({index}, of={of}) is not valid. It needs 2 folds or more, counted from 0.")
        folds = self._deal([1 / of] * of, seed, stratify, group, "fold")
        return {"train": self._part(folds != index, "train"), "val": self._part(folds == index, "val")}

    def standardize(self, *columns: str, missing: Literal["mean", "keep"] | None = None) -> Data:
        """Give these columns mean 0 and deviation 1 in float32, by the training rows, in every split.

        With `missing`, NaN counts in neither, and then becomes the mean or is kept.
        """
        if missing not in ("mean", "keep", None):
            raise Refused(f"missing={missing!r} is not valid. Give 'mean' or 'keep'.")
        if self.live.evaluation:
            raise self._needs_cache("standardize")
        self._check_before_augment("standardize")
        return replace(self, scaled={**self.scaled, **dict.fromkeys(self._names(columns, "standardize"), missing)})

    def encode(
        self, *columns: str, unknown: str | None = None, min_rows: int = 1, classes: Iterable[Any] | None = None
    ) -> Data:
        """Replace categories by indices in every split: those of `classes`, or else those in `min_rows` training rows.

        `unknown` names one more index, for all other values.
        """
        check_count(min_rows, "min_rows")
        if min_rows > 1 and (unknown is None or classes is not None):
            raise Refused("min_rows gives rare values the index of unknown=. Name that, and leave classes= out.")
        coding = Coding(unknown, min_rows, None if classes is None else _checked_classes(classes))
        if self.live.evaluation:
            raise self._needs_cache("encode")
        self._check_before_augment("encode")
        return replace(self, coded={**self.coded, **dict.fromkeys(self._names(columns, "encode"), coding)})

    def sample(self, weights: Any = None, *, rows: int | None = None) -> Data:
        """Draw training rows in proportion to a column or an array. An epoch has `rows`, or as many as there are."""
        if rows is not None:
            check_count(rows, "rows")
        values = np.ones(len(self)) if weights is None else self._values(weights, "sample", numbers=True)
        if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values >= 0)).all() or not values.any():
            raise Refused("Weights must be finite numbers, none below 0 and some above.")
        values = values.astype(np.float64) * (1 if self.sampling.weights is None else self.sampling.weights)
        return replace(self, sampling=replace(self.sampling, weights=values, rows=rows or self.sampling.rows))

    def balance(self, column: str, *, rows: int | None = None) -> Data:
        """Draw training rows so that each value of a column comes as often."""
        self._check_stored("balance")
        if self.sampling.balance:
            raise Refused(
                f"The data is balanced by {self.sampling.balance!r} already. Make one column of both with .map."
            )
        [name] = self._names([column], "balance")
        weighted = self.sample(rows=rows)
        return replace(weighted, sampling=replace(weighted.sampling, balance=name))

    def group_by_length(self, column: str) -> Data:
        """Fill each training batch with rows of about one length in this column, so that less is padding."""
        self._check_stored("group_by_length")
        [name] = self._names([column], "group_by_length")
        return replace(self, sampling=replace(self.sampling, by_length=name))

    def in_order(self) -> Data:
        """Train on the rows in their stored order, with no shuffling."""
        return replace(self, sampling=replace(self.sampling, shuffled=False))

    def drop_last(self) -> Data:
        """Leave out the short last batch of each training epoch."""
        return replace(self, sampling=replace(self.sampling, drop_last=True))

    def weights(self) -> np.ndarray | None:
        """The weight of each row in training, if rows are drawn."""
        weights = self.sampling.weights
        if weights is None or not self.sampling.balance:
            return weights
        classes = np.unique(self._values(self.sampling.balance, "balance"), return_inverse=True)[1]
        totals = np.bincount(classes, weights)
        return weights / np.where(totals > 0, totals, 1)[classes]

    def _with_source(self, source: Source) -> Data:
        pads = () if self.live.training else self.live.pads
        for name in (self.sampling.balance, self.sampling.by_length, *self.scaled, *self.coded, *pads):
            if name and name not in source.names:
                raise Refused(f"Column {name!r} is dropped here, but an earlier call needs it.")
        return replace(self, source=source)

    def _subset(self, rows: np.ndarray) -> Data:
        weights = self.sampling.weights
        sampling = replace(self.sampling, weights=None if weights is None else weights[rows])
        return replace(self, source=Subset(self.source, rows), sampling=sampling)

    def _part(self, mask: np.ndarray, name: str) -> Data:
        if not mask.any():
            raise Refused(f"{name!r} gets none of the {len(self):,} rows. It needs a larger share, or more groups.")
        return replace(self._subset(np.flatnonzero(mask)), skipped=self.skipped if name == "train" else 0)

    def _deal(self, shares: list[float], seed: int, stratify: Any, group: Any, method: str) -> np.ndarray:
        if self.source.pipeline:
            raise self._needs_cache(method)
        if not len(self):
            raise Refused(f"The data has no rows to .{method}.")
        strata, groups = (None if by is None else self._values(by, method) for by in (stratify, group))
        return partition.deal(len(self), shares, seed, strata, groups)

    def _values(self, given: Any, method: str, numbers: bool = False) -> np.ndarray:
        if isinstance(given, str):
            self._check_stored(f"{method} by a column")
            return scanning.column(self.source, self._names([given], method)[0], numbers)
        if (values := np.asarray(given)).shape != (len(self),):
            raise Refused(f".{method} needs a value for each of {len(self):,} rows, and got {list(values.shape)}.")
        return values

    def _names(self, given: Sequence[Any], method: str) -> list[str]:
        given = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
        if not self.source.names:
            raise Refused(f"The data has no rows to .{method}. Check its files or arrays.")
        if not given:
            raise Refused(f".{method} needs the name of a column. There is: {', '.join(self.columns)}.")
        return list(dict.fromkeys(scanning.find_name(name, self.source.names) for name in given))

    def _check_stored(self, method: str) -> None:
        if self.live.evaluation or self.source.pipeline:
            raise self._needs_cache(method)

    def _check_unfinished(self, method: str) -> None:
        if self.scaled or self.coded:
            raise Refused(f".standardize and .encode are fitted last, so .{method} would not see them. Call it before.")
        self._check_before_augment(method)
        self._check_before_collate(method)

    def _check_before_augment(self, method: str) -> None:
        if self.live.training != self.live.evaluation:
            raise Refused(f".{method} works on stored rows, and .augment each epoch after it. Call .{method} first.")

    def _check_before_collate(self, method: str) -> None:
        if self.live.collate not in (None, default_collate):
            raise Refused(f".{method} works on rows, and .collate makes batches of them. Call .{method} first.")

    def _needs_cache(self, method: str) -> Refused:
        return Refused(f".{method} needs stored rows, and these are made afresh each epoch. Call .cache() first.")


def _check_function(function: Any, method: str) -> None:
    if not callable(function):
        raise Refused(f".{method} takes a function, and got a {type(function).__name__}.")


def _checked_classes(given: Iterable[Any]) -> list[Any]:
    # A set's order differs from one start to the next.
    ordered = isinstance(given, Iterable) and not isinstance(given, str | set | frozenset)
    names = [name.item() if hasattr(name, "item") else name for name in given] if ordered else []
    if not names or not all(isinstance(name, str | int | None) for name in names):
        raise Refused(f"classes={given!r:.80} is not valid. Give a list of texts or whole numbers, in order of index.")
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise Refused(f"classes has {name!r} {count} times. Give each once.")
    return names


def _check_cache(where: str) -> None:
    if where not in ("disk", "memory"):
        raise Refused(f"A cache is on 'disk' or in 'memory', not {where!r}.")


def check_count(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise Refused(f"{name}={value!r} is not valid. Give a whole number above 0.")
