"""Class indices and scales, which the training rows decide for every split."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.datasets import arrow, cache, columns, scanning
from lockstep.datasets.columns import Column
from lockstep.datasets.data import Coding, Data
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.source import Source
from lockstep.datasets.views import Converted

MOST_CATEGORIES = 1_000_000


@dataclass(frozen=True)
class Fitted:
    """By column: the names in order of index, and the "mean" and "std" that were taken out."""

    classes: dict[str, list[Any]]
    scales: dict[str, dict[str, Any]]
    coded: dict[str, str | None]
    """The columns of `classes` that are encoded, each with the name that stands for unseen values."""

    def spelled_as(self, names: list[str]) -> Fitted:
        """For data whose columns may be in another letter case."""
        others = {name.casefold(): name for name in names if name not in self.classes | self.scales}

        def respelled(by_column: dict[str, Any]) -> dict[str, Any]:
            return {c if c in names else others.get(c.casefold(), c): value for c, value in by_column.items()}

        return Fitted(respelled(self.classes), respelled(self.scales), respelled(self.coded))


def fit(sets: Mapping[str, Data]) -> Fitted:
    """What was asked of any data set holds for all that have the column."""
    source = sets["train"].source
    classes: dict[str, list[Any]] = {}
    for data in (*sets.values(), sets["train"]):
        classes |= data.classes
    coded = {name: coding for data in sets.values() for name, coding in data.coded.items()}
    scaled = {name: missing for data in sets.values() for name, missing in data.scaled.items()}
    for name in (*coded, *scaled):
        scanning.find_name(name, source.names, "The 'train' data")
        if name in classes or (name in coded and name in scaled):
            raise Refused(f"Column {name!r} holds indices of classes, so it is neither encoded again nor scaled.")
    codes = {name: _codes(source, name, coding) for name, coding in coded.items()}
    scales = _remembered(f"scales {scaled}", source.select(list(scaled)), partial(_scales, scaled)) if scaled else {}
    return Fitted(classes | codes, scales, {name: coding.unknown for name, coding in coded.items()})


def convert(split: str, data: Data, fitted: Fitted) -> Data:
    """The data set with the run's class indices, codes and scales."""
    fitted = fitted.spelled_as(data.source.names)
    coded, scales = fitted.coded, fitted.scales
    for name in {*data.scaled} - scales.keys() | data.coded.keys() - coded.keys():
        raise Refused(f"Column {name!r} of the {split!r} data is to be scaled or encoded, and in training it was not.")
    classes = {name: names for name, names in fitted.classes.items() if name not in coded}
    data = with_classes(data, classes, f"the {split!r} data")
    codes = {name: fitted.classes[name] for name in coded}
    own = {n: _Encode(n, split, names, coded[n]) for n, names in codes.items() if n in data.source.names}
    for name, encode in own.items():  # Now, and not at the first evaluation.
        if split != "train" and encode.unknown is None:
            encode.numbers(_counts(data.source, name))
    functions = own | {n: partial(_scale, n, **scale) for n, scale in scales.items() if n in data.source.names}
    if not functions:
        return data
    missing = [(name, scale["missing"]) for name, scale in sorted(scales.items()) if "missing" in scale]
    converted = Converted(data.source, functions, (sorted(functions), codes, coded, *missing), scales)
    converted.row_bytes += sum(3 * data.source.select([n]).row_bytes for n in scales if _is_bytes(data, n))
    return replace(data, source=converted)


def with_classes(data: Data, classes: Mapping[str, list[str]], where: str) -> Data:
    """The data set with these indices for its class names."""
    functions = {}
    for column, own in data.classes.items():
        names = classes.get(column, own)
        if own != names[: len(own)]:
            numbers = {name: number for number, name in enumerate(names)}
            for name in [name for name in own if name not in numbers]:
                raise Refused(
                    f"{name!r} is a class of {where}, but not of the training data. {suggest(name, names)} "
                    "If it is meant, give all classes to each with ls.read(path, classes=[...])."
                )
            if data.mapped:
                raise Refused(
                    f"A function has seen the classes of {where} under other indices than the run's. Read the folder "
                    "that has all classes first, or give them to each with ls.read(path, classes=[...])."
                )
            functions[column] = partial(_renumber, np.array([numbers[name] for name in own]))
    source = Converted(data.source, functions, classes) if functions else data.source
    return replace(
        data, source=source, classes={column: classes.get(column, own) for column, own in data.classes.items()}
    )


def _is_bytes(data: Data, name: str) -> bool:
    """Whether a column grows much when it becomes float32."""
    if name not in data.source.names or data.source.in_memory:
        return False
    return bool(next(data.source.select([name]).read(np.arange(1)))[name].dtype.itemsize == 1)


def _remembered(what: str, source: Source, compute: Any) -> Any:
    return compute(source) if source.in_memory else cache.remember(f"{what} {source.key()}", lambda: compute(source))


def _codes(source: Source, name: str, coding: Coding) -> list[Any]:
    counts = _counts(source, name)
    names = coding.classes or [value for value, rows in counts.items() if rows >= coding.min_rows]
    names = names + [coding.unknown] * (coding.unknown is not None and coding.unknown not in names)
    if coding.classes:
        _Encode(name, "train", names, coding.unknown).numbers(counts)
    return names


def _counts(source: Source, name: str) -> dict[Any, int]:
    """The rows of each category, in sorted order."""

    def find(source: Source) -> list[Any]:
        found: Counter[Any] = Counter()
        for block in scanning.scan(source):
            values, rows = _as_categories(name, block[name]).value_counts().flatten()
            found.update(dict(zip(values.to_pylist(), rows.to_pylist(), strict=True)))
            if len(found) > MOST_CATEGORIES:
                raise Refused(f"Column {name!r} has more than the limit of {MOST_CATEGORIES:,} categories.")
        return [[value, found[value]] for value in (*sorted(found.keys() - {None}), *[None] * (None in found))]

    return dict(_remembered("counts", source.select([name]), find))


def _as_categories(name: str, column: Column) -> pa.Array:
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind == "f":
        # Whole numbers with gaps are floats, in pandas and after fill=nan.
        whole = np.where(gaps := np.isnan(column), 0, column)
        if ((whole == whole.round()) & (np.abs(whole) <= 2 ** (np.finfo(column.dtype).nmant + 1))).all():
            return pa.array(whole.astype(np.int64), mask=gaps)
    array = pa.array(column) if isinstance(column, np.ndarray) and column.ndim == 1 else column
    if isinstance(array, np.ndarray) or not str(array.type).startswith(("large_string", "int", "uint", "bool", "null")):
        raise Refused(f"Column {name!r} holds {columns.kinds_of({name: column})[name]}. Encode text or whole numbers.")
    return array


class _Encode:
    def __init__(self, column: str, split: str, names: list[Any], unknown: str | None) -> None:
        self._column, self._split, self.unknown = column, split, unknown
        # The type of a CSV column follows from its own file, so the "12" of one is the 12 of another.
        self._numbers = {_spelling(name): number for number, name in enumerate(names)}
        self._numbers |= {name: number for number, name in enumerate(names)}

    def __call__(self, column: Column) -> np.ndarray:
        encoded = _as_categories(self._column, column).dictionary_encode(null_encoding="encode")
        return self.numbers(encoded.dictionary.to_pylist())[arrow.as_numpy(encoded.indices)]

    def numbers(self, found: Iterable[Any]) -> np.ndarray:
        return np.array(
            [self._numbers[name] if name in self._numbers else self._other(name) for name in found], np.int64
        )

    def _other(self, name: Any) -> int:
        if (spelling := _spelling(name)) in self._numbers:
            return self._numbers[spelling]
        if self.unknown is None:
            raise Refused(
                f"Column {self._column!r} of the {self._split!r} data has {name!r}, which "
                f"{'is not among its classes' if self._split == 'train' else 'no training row has'}. "
                f"Give .encode({self._column!r}, unknown='other') to have an index for such values."
            )
        return self._numbers[self.unknown]


def _spelling(name: Any) -> str:
    """As a CSV file would have it, in which spaces stray and truth values have any letter case."""
    text = "" if name is None else unicodedata.normalize("NFC", str(name)).strip()
    return text.lower() if text.lower() in ("true", "false") else text


def _renumber(numbers: np.ndarray, column: np.ndarray) -> np.ndarray:
    return np.where(column < 0, column, numbers[column])  # Hugging Face marks a row with no label by -1.


def _scales(missing: Mapping[str, str | None], source: Source) -> dict[str, dict[str, Any]]:
    """Along a row's first axis, which holds features or channels. Blocks are merged as by Chan et al."""
    moments: dict[str, tuple[Any, Any, Any]] = {}
    for block in columns.recut(scanning.scan(source), max(1, (1 << 20) // source.row_bytes)):
        for name, column in block.items():
            values = _numbers(name, column).astype(np.float64)
            if not (is_whole := np.isfinite(values).all()) and (not missing[name] or np.isinf(values).any()):
                raise Refused(
                    f"Column {name!r} of the 'train' data has NaN or infinite values, so it has no mean. "
                    f"If NaN marks a gap, write .standardize({name!r}, missing='mean'). Correct infinite values."
                )
            axes = (0, *range(2, values.ndim))
            present = values if is_whole else np.ma.masked_invalid(values)
            mean, variance = np.ma.filled(present.mean(axes), 0), np.ma.filled(present.var(axes), 0)
            count = values.size // mean.size if is_whole else np.isfinite(values).sum(axes)
            before, old_mean, old_squares = moments.get(name, (0, mean, 0))
            step, total = mean - old_mean, np.maximum(before + count, 1)
            squares = old_squares + variance * count + step**2 * before * count / total
            moments[name] = (before + count, old_mean + step * count / total, squares)
    scales = {}
    for name, (count, mean, squares) in moments.items():
        if not np.all(count):
            raise Refused(f"Column {name!r} of the 'train' data has only gaps, so it has no mean. Leave it out.")
        deviation = np.sqrt(squares / count)
        is_constant = deviation <= 1e-12 * np.abs(mean)
        scales[name] = {"mean": mean.tolist(), "std": np.where(is_constant, 1.0, deviation).tolist()}
        scales[name] |= {"missing": missing[name]} if missing[name] else {}
    return scales


def _numbers(name: str, column: Column) -> np.ndarray:
    if not isinstance(column, np.ndarray):
        kind = columns.kinds_of({name: column})[name]
        raise Refused(f"Column {name!r} holds {kind}. Only numbers of one shape can be standardized.")
    return column


def _scale(name: str, column: Column, mean: Any, std: Any, missing: str | None = None) -> np.ndarray:
    values = _numbers(name, column)
    if values.shape[1:2] != np.shape(mean):
        raise Refused(f"Column {name!r} has rows of shape {list(values.shape[1:])}, unlike the training rows.")
    exact = np.result_type(values.dtype, np.float32)
    mean, std = (np.array(v, exact).reshape(np.shape(v) + (1,) * (values.ndim - 2)) for v in (mean, std))
    scaled: np.ndarray = ((values - mean) / std).astype(np.float32, copy=False)
    return np.where(np.isnan(scaled), np.float32(0), scaled) if missing == "mean" else scaled
